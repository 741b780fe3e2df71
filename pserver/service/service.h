#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <optional>

#include "common/base/clock.h"
#include "common/base/thread_pool.h"
#include "common/process/launcher_heartbeat.h"
#include "common/transport/transport.h"
#include "pserver/core/host.h"

namespace gradwire::pserver {

// Gives a Host its sockets, clock and threads.
class Service {
 public:
  // With one thread, the updates run on the thread that serves the streams, while their gradients
  // are still in its cache.
  Service(const ServerOptions& options, int threads, std::function<void(const std::string&)> log,
          Access access = {});

  // Returns the address that was bound.
  absl::StatusOr<std::string> Listen(const std::string& address);

  // Serves until the job has ended, and returns its outcome.
  absl::Status Run();

  // Leads to Server::Stop. It is safe in a signal handler; `signal` must be a literal.
  void RequestStop(const char* signal) { stop_signal_ = signal; }

 private:
  void Apply(Effects effects);
  void SendFetch(const Fetch& fetch);
  void Dispatch(const Transport::Event& event);
  // Hands back or postpones the tasks that are done. With one thread, it runs one first.
  void CollectTasks();
  void HandBack(Task& task);
  // Any thread may call this.
  void RunTask(Task& task) const;

  const std::function<void(const std::string&)> log_;
  const std::shared_ptr<Tracer> tracer_;
  const std::string roster_file_;
  AwakeClock clock_;
  LauncherHeartbeat launcher_;
  // Gradients arrive in these buffers, which then hold new weights. Trainers on the host can read
  // those where they lie.
  const BufferPool buffers_{BufferPool::kShareable};
  // These threads help the one that serves the streams, with its copies and its work on tables. It
  // waits for them, so they take no task.
  ThreadPool helpers_;
  Host host_;
  Transport transport_;
  size_t queue_limit_ = 0;
  std::atomic<const char*> stop_signal_ = nullptr;
  std::optional<absl::Status> outcome_;

  // The streams that this pserver has opened to others.
  std::map<StreamId, FetchKey> fetches_;
  // With one thread, the tasks that are yet to run.
  std::deque<Task> waiting_;
  // A checkpoint's tasks that are done. Handing one back begins the work on the next pages.
  std::vector<Task> postponed_;
  absl::Time postponed_since_;
  Mutex mutex_;
  std::vector<Task> done_ ABSL_GUARDED_BY(mutex_);
  // Last, so that their threads end before what they use.
  ThreadPool checkpoint_thread_{1};
  // Several, so that one trainer's rows do not wait for another's.
  ThreadPool row_threads_;
  std::optional<ThreadPool> pool_;
};

}  // namespace gradwire::pserver
