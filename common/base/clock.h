#pragma once

#include "absl/time/time.h"

namespace gradwire {

// Seconds on the monotonic clock.
double MonotonicSeconds();

// The time for an event loop that reads it at least every `kTick`. It leaves out the loop's own
// stalls, so a process that was stopped or starved does not wake up and blame its peers.
class AwakeClock {
 public:
  static constexpr absl::Duration kTick = absl::Milliseconds(25);

  absl::Time Now();

 private:
  double last_reading_ = MonotonicSeconds();
  absl::Time now_ = absl::UnixEpoch();
};

}  // namespace gradwire
