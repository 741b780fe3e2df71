#include "common/transport/shared_loop.h"

#include <algorithm>
#include <cfenv>
#include <cmath>

#include "common/base/clock.h"
#include "common/transport/resources.h"

namespace gradwire {
namespace {

constexpr double kStandbySeconds = 500e-6;
// While callers keep coming, the thread looks ever more seldom, since each look slows them.
constexpr double kLongestNapSeconds = 4e-3;

// A script may flush denormal numbers to zero, and the loop's arithmetic must have the same bits on
// any thread.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    fegetmode(&callers_);
    fesetmode(FE_DFL_MODE);
  }
  ~DefaultFloatMode() { fesetmode(&callers_); }

 private:
  femode_t callers_{};
};

}  // namespace

absl::Status SharedLoop::Start() {
  GW_ASSIGN_OR_RETURN(thread_, StartThread([this] { Serve(); }));
  return absl::OkStatus();
}

void SharedLoop::Join() {
  if (thread_.joinable()) thread_.join();
}

void SharedLoop::Notify() {
  MutexLock lock(mutex_);
  if (runner_ != kNobody) {
    body_.interrupt();
  } else if (MonotonicSeconds() > standby_until_) {
    needed_.notify_one();
  }
}

void SharedLoop::Await(absl::FunctionRef<bool()> done, double deadline) {
  double now = MonotonicSeconds();
  {
    MutexLock lock(mutex_);
    if (finished_ || now >= deadline || done()) return;
    if (runner_ != kNobody || over_) {
      Waiter waiter{done};
      waiters_.push_back(&waiter);
      while (!waiter.released && (now = MonotonicSeconds()) < deadline)
        lock.WaitFor(released_, std::min(3600.0, deadline - now));
      std::erase(waiters_, &waiter);
      return;
    }
    runner_ = kCaller;
    ++callers_;
  }
  const DefaultFloatMode float_mode;
  const auto wants_more = [&] { return !done() && (now = MonotonicSeconds()) < deadline; };
  while (Turn(deadline - now, wants_more)) continue;
}

void SharedLoop::Serve() {
  const DefaultFloatMode float_mode;
  while (StandBy()) {
    while (Turn(INFINITY, [] { return true; })) continue;
  }
  body_.finish();
  MutexLock lock(mutex_);
  finished_ = true;
  for (Waiter* waiter : waiters_) waiter->released = true;
  released_.notify_all();
}

bool SharedLoop::StandBy() {
  MutexLock lock(mutex_);
  double nap = kStandbySeconds;
  for (uint64_t seen = callers_; !over_;) {
    const bool more_have_come = std::exchange(seen, callers_) != callers_;
    if (more_have_come) nap = std::min(2 * nap, kLongestNapSeconds);
    if (runner_ == kCaller ? more_have_come : standby_until_ > MonotonicSeconds()) {
      lock.WaitFor(needed_, nap);
    } else if (runner_ == kCaller) {
      parked_ = true;
      lock.Wait(needed_);
    } else {
      runner_ = kThread;
      return true;
    }
  }
  return false;
}

bool SharedLoop::Turn(double seconds, absl::FunctionRef<bool()> wants_more) {
  const bool over = !body_.turn(seconds);
  bool releases = false, wakes_thread = false, goes_on = false;
  {
    MutexLock lock(mutex_);
    over_ = over;
    std::erase_if(waiters_, [&](Waiter* waiter) {
      waiter->released = waiter->done();
      releases |= waiter->released;
      return waiter->released;
    });
    const bool stands_by = runner_ == kThread && releases && waiters_.empty();
    goes_on = !over && !stands_by && wants_more();
    if (!goes_on) {
      runner_ = kNobody;
      standby_until_ = waiters_.empty() ? MonotonicSeconds() + kStandbySeconds : 0;
      wakes_thread = std::exchange(parked_, false) || over || !waiters_.empty();
    }
  }
  if (releases) released_.notify_all();
  if (wakes_thread) needed_.notify_one();
  return goes_on;
}

}  // namespace gradwire
