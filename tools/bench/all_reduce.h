#pragma once

#include <string>

#include "common/base/status.h"
#include "gradwire/collective.h"

namespace gradwire {

struct AllReduceBench {
  int64_t bytes = 0;
  int steps = 20;
  // Untimed steps after the first.
  int warmup = 3;
  // When the ranks were launched, in MonotonicSeconds.
  double launched = 0;
};

// Sums a float32 array in place, again and again. Rank 0 gets the figures as a line of JSON, and
// the others nothing. A wrong sum is an error.
absl::StatusOr<std::string> RunAllReduceBench(const AllReduceBench& bench,
                                              const collective::Group& world);

}  // namespace gradwire
