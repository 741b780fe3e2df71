// The clock and the figures that the benchmarks share.

#pragma once

#include <functional>
#include <nlohmann/json.hpp>

#include "common/base/status.h"
#include "gradwire/collective.h"

namespace gradwire {

using Figures = nlohmann::ordered_json;

struct Timing {
  int steps = 20;
  // Untimed steps after the first.
  int warmup = 3;
  // When the ranks were launched, in MonotonicSeconds.
  double launched = 0;
  // The pservers' process ids, if they are known.
  std::vector<std::string> pservers;
};

// Calls `step` with 0, 1, 2 and so on, and all ranks enter the timed ones together. Rank 0 gets the
// figures, and the others null.
absl::StatusOr<Figures> TimeSteps(const std::string& workload, const Timing& timing,
                                  const collective::Group& world,
                                  const std::function<absl::Status(int)>& step);

// To four places.
double Rounded(double value);

}  // namespace gradwire
