#include "collective/operation.h"

#include "common/base/clock.h"

namespace gradwire::collective {

void Operation::Complete(absl::StatusOr<Result> result) {
  {
    MutexLock lock(mutex_);
    result_ = std::move(result);
  }
  completed_.notify_all();
}

bool Operation::awaited() const { return waiters > 0 || MonotonicSeconds() - last_wait_ < 0.1; }

const absl::StatusOr<Result>* Operation::WaitFor(absl::Duration timeout) {
  const double deadline = MonotonicSeconds() + absl::ToDoubleSeconds(timeout);
  MutexLock lock(mutex_);
  while (!result_) {
    const double left = deadline - MonotonicSeconds();
    if (left <= 0) return nullptr;
    ++waiters;
    lock.WaitFor(completed_, std::min(left, 3600.0));
    last_wait_ = MonotonicSeconds();
    --waiters;
  }
  return &*result_;
}

}  // namespace gradwire::collective
