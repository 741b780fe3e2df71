#pragma once

#include <algorithm>

#include "absl/time/time.h"

namespace gradwire::collective {

// Decides when a rank says whom it waits for: after 3 seconds, 30 seconds and 5 minutes, and then
// every 10 minutes.
class Reminder {
 public:
  static constexpr absl::Duration kFirst = absl::Seconds(3);

  // Returns true once for each of those times.
  bool Due(absl::Duration waited) {
    if (waited < next_) return false;
    next_ = waited + std::min(9 * waited, absl::Minutes(10));
    return true;
  }

 private:
  absl::Duration next_ = kFirst;
};

}  // namespace gradwire::collective
