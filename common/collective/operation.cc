#include "common/collective/operation.h"

#include "common/base/clock.h"

namespace gradwire::collective {

void Operation::Complete(absl::StatusOr<Result> result) {
  {
    MutexLock lock(mutex_);
    result_ = std::move(result);
  }
  completed_.notify_all();
}

const absl::StatusOr<Result>* Operation::WaitFor(absl::Duration timeout) {
  if (timeout > absl::ZeroDuration()) awaited = true;
  const double deadline = MonotonicSeconds() + absl::ToDoubleSeconds(timeout);
  MutexLock lock(mutex_);
  while (!result_) {
    const double left = deadline - MonotonicSeconds();
    if (left <= 0) return nullptr;
    lock.WaitFor(completed_, std::min(left, 3600.0));
  }
  return &*result_;
}

}  // namespace gradwire::collective
