#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "collective/engine.h"
#include "collective/rendezvous.h"
#include "common/base/clock.h"

namespace gradwire::collective {

// Gives an Engine its streams, clock and thread. Thread-safe.
class Driver {
 public:
  // A world of one has no transport, and runs each call on its caller's thread.
  Driver(int rank, std::unique_ptr<Transport> transport, Mesh mesh);
  ~Driver() { Close(); }

  // Starts the thread of a world of several ranks.
  absl::Status Start();

  int rank() const { return rank_; }
  const std::vector<std::string>& addresses() const { return addresses_; }
  void Submit(std::shared_ptr<Operation> operation);
  // Fails the calls that are under way, and waits a little for the peers to hear of it.
  void Close();

 private:
  void Serve();
  void Dispatch(const Transport::Event& event);
  void Flush();

  const int rank_;
  const std::vector<StreamId> streams_;
  const std::vector<std::string> addresses_;
  const absl::Duration timeout_;
  std::vector<Transport::Event> backlog_;
  AwakeClock clock_;
  Engine engine_;
  std::unique_ptr<Transport> transport_;

  Mutex mutex_;
  std::vector<std::shared_ptr<Operation>> submitted_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::once_flag closed_;
  std::thread thread_;
};

}  // namespace gradwire::collective
