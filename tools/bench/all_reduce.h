#pragma once

#include "tools/bench/timing.h"

namespace gradwire {

// Sums a float32 array in place, again and again. A wrong sum is an error.
absl::StatusOr<Figures> RunAllReduceBench(int64_t bytes, const Timing& timing,
                                          const collective::Group& world);

}  // namespace gradwire
