#pragma once

#include <condition_variable>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/base/file.h"
#include "common/base/mutex.h"
#include "common/base/status.h"

namespace gradwire {

// Runs an event loop on a thread of its own, or on a caller that is waiting for the loop anyway.
// Handing a request to another thread and getting the answer back takes longer than a small step.
//
// So once the loop has served a caller, its thread stands by for a moment. A caller that comes
// meanwhile takes the turns itself. Otherwise the thread goes on. The class is thread-safe, and the
// turns never overlap.
class SharedLoop {
 public:
  struct Body {
    // Does what there is to do, after waiting at most this many seconds for anything. Returns false
    // once the loop is over.
    std::function<bool(double seconds)> turn;
    // Ends the wait of the present turn, or else of the next. Any thread may call it.
    std::function<void()> interrupt;
    // Runs on the loop's thread after the last turn. No call of `interrupt` follows.
    std::function<void()> finish;
  };

  explicit SharedLoop(Body body) : body_(std::move(body)) {}
  ~SharedLoop() { Join(); }

  absl::Status Start();
  // Waits until the loop is over, and has finished.
  void Join();

  // Says that the next turn has new work to do. That turn comes at once, or within a few
  // milliseconds if a caller has only just left.
  void Notify();
  // Waits until `done` holds, the loop is over, or MonotonicSeconds has passed `deadline`. Only the
  // body may make `done` true. It is called on any thread, and must not block.
  void Await(absl::FunctionRef<bool()> done, double deadline);

 private:
  enum Runner { kNobody, kThread, kCaller };

  struct Waiter {
    absl::FunctionRef<bool()> done;
    bool released = false;
  };

  void Serve();
  // Waits until the thread is to run the loop. Returns false if the loop is over.
  bool StandBy();
  // The alarm rings after this many seconds, or with none never.
  void SetAlarm(std::optional<double> seconds) const;
  // Makes the loop free for whoever comes next.
  void Relieve() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes one turn, and releases the waiters that it has served. Returns whether the runner is to
  // go on; if not, it has been relieved.
  // An exception ends the process, since a caller that caught it would leave the loop with nobody.
  bool Turn(double seconds, absl::FunctionRef<bool()> wants_more) noexcept;

  const Body body_;
  Mutex mutex_;
  Runner runner_ ABSL_GUARDED_BY(mutex_) = kNobody;
  bool over_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<Waiter*> waiters_ ABSL_GUARDED_BY(mutex_);
  std::condition_variable released_;

  // Counts the callers that have run the loop.
  uint64_t callers_ ABSL_GUARDED_BY(mutex_) = 0;
  // The thread stands by until this time.
  double standby_until_ ABSL_GUARDED_BY(mutex_) = 0;
  // The callers' waits are long, so the thread does not look in on them. Each caller stops the
  // alarm, and sets it again when it leaves.
  bool parked_ ABSL_GUARDED_BY(mutex_) = false;
  double caller_came_at_ ABSL_GUARDED_BY(mutex_) = 0;
  // The thread sleeps on this timerfd, which a caller can set without waking it.
  Descriptor alarm_;
  std::thread thread_;
};

}  // namespace gradwire
