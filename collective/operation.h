#pragma once

#include <atomic>
#include <cmath>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "collective/array.h"
#include "collective/scattered.h"
#include "common/base/clock.h"
#include "common/base/status.h"
#include "proto/internal/collective.pb.h"

namespace gradwire::collective {

using Announce = wire::Announce;

// One member's call, shared between its caller and the engine.
class Operation {
 public:
  // Fixed before the engine sees it.
  uint64_t channel = 0;
  // Ranks in the world, in the group's order.
  std::vector<int> members;
  // Without the two arrays, which the engine adds.
  Announce announce;
  std::optional<Array> input;
  std::optional<Array> output;
  // The memory of both, which then have no `data`, in an all-reduce of several arrays in place.
  Scattered pieces;
  // The caller's output, if `output` only stands in for it on the host.
  std::optional<Array> device_output;
  absl::Status staging_status;

  // The rest is thread-safe.

  std::atomic<int> waiters = 0;
  std::atomic<double> last_wait = -INFINITY;
  std::atomic<bool> cancelled = false;
  // Of the copy to `device_output`.
  std::once_flag copied;
  absl::Status copy_status;

  // Somebody is waiting for it, or was a moment ago, since a caller may wait in slices.
  bool awaited() const { return waiters > 0 || MonotonicSeconds() - last_wait < 0.1; }

  // It is called once.
  void Complete(absl::StatusOr<Result> result) {
    result_ = std::move(result);
    complete_ = true;
  }
  // Null until it is complete. The result never changes.
  const absl::StatusOr<Result>* result() const { return complete_ ? &result_ : nullptr; }

 private:
  absl::StatusOr<Result> result_;
  std::atomic<bool> complete_ = false;
};

}  // namespace gradwire::collective
