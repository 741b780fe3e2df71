#include "common/base/clock.h"

#include <algorithm>
#include <chrono>

namespace gradwire {

double MonotonicSeconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

absl::Time AwakeClock::Now() {
  const double reading = MonotonicSeconds();
  now_ += std::min(absl::Seconds(reading - last_reading_), 4 * kTick);
  last_reading_ = reading;
  return now_;
}

}  // namespace gradwire
