#pragma once

#include <memory>
#include <vector>

#include "collective/engine.h"
#include "collective/rendezvous.h"
#include "common/base/clock.h"
#include "common/transport/shared_loop.h"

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
  // Returns whether the operation is complete, after waiting at most this long.
  bool Await(Operation& operation, absl::Duration timeout);
  // Fails the calls that are under way, and waits a little for the peers to hear of it.
  void Close();

 private:
  // These run within the loop.
  bool Turn(double seconds);
  // Gives the engine the callers' new calls, and returns whether there were any.
  bool TakeSubmissions(absl::Time now);
  size_t RankOf(StreamId stream) const;
  void Finish();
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
  absl::Time next_tick_ = clock_.Now();
  // Once this rank is leaving, it waits until then for its peers to end their streams.
  std::optional<absl::Time> leave_by_;

  Mutex mutex_;
  std::vector<std::shared_ptr<Operation>> submitted_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::once_flag closed_;
  SharedLoop loop_;
};

}  // namespace gradwire::collective
