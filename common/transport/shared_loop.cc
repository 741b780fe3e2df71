#include "common/transport/shared_loop.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cfenv>
#include <cmath>

#include "absl/time/time.h"
#include "common/base/clock.h"
#include "common/transport/resources.h"

namespace gradwire {
namespace {

constexpr double kStandbySeconds = 500e-6;
// While callers keep coming, the thread looks ever more seldom, since each look slows them.
constexpr double kLongestNapSeconds = 4e-3;
// Beside a wait this long, two system calls for the alarm cost next to nothing.
constexpr double kLongWaitSeconds = 200e-6;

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
  alarm_ = Descriptor(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
  if (!alarm_.valid()) return Exhausted("cannot make a timer: ", DescribeError(errno));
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
    SetAlarm(0);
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
    caller_came_at_ = now;
    if (parked_) SetAlarm(std::nullopt);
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
  double nap = kStandbySeconds;
  std::optional<uint64_t> seen;
  while (true) {
    {
      MutexLock lock(mutex_);
      if (over_) return false;
      const bool more_have_come = seen.value_or(callers_) != callers_;
      seen = callers_;
      if (more_have_come) nap = std::min(2 * nap, kLongestNapSeconds);
      const double now = MonotonicSeconds();
      parked_ = runner_ == kCaller && now - caller_came_at_ > kLongWaitSeconds;
      if (runner_ == kNobody && now >= standby_until_) {
        runner_ = kThread;
        return true;
      }
      if (!parked_) SetAlarm(nap);
    }
    uint64_t rings = 0;
    std::ignore = read(alarm_.get(), &rings, sizeof rings);
  }
}

void SharedLoop::SetAlarm(std::optional<double> seconds) const {
  // A time of zero stops the timer.
  itimerspec timer{};
  if (seconds) timer.it_value = absl::ToTimespec(absl::Seconds(*seconds) + absl::Nanoseconds(1));
  timerfd_settime(alarm_.get(), 0, &timer, nullptr);
}

void SharedLoop::Relieve() {
  const bool was_caller = std::exchange(runner_, kNobody) == kCaller;
  const bool is_needed = over_ || !waiters_.empty();
  const double now = MonotonicSeconds();
  standby_until_ = is_needed ? 0 : now + kStandbySeconds;
  if (was_caller && (is_needed || parked_)) SetAlarm(is_needed ? 0 : kStandbySeconds);
  parked_ &= now - caller_came_at_ > kLongWaitSeconds;
}

bool SharedLoop::Turn(double seconds, absl::FunctionRef<bool()> wants_more) noexcept {
  const bool over = !body_.turn(seconds);
  bool releases = false, goes_on = false;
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
    if (!goes_on) Relieve();
  }
  if (releases) released_.notify_all();
  return goes_on;
}

}  // namespace gradwire
