#pragma once

#include "tests/simulation/process.h"
#include "tests/simulation/scenario.h"

namespace gradwire::simulation {

// A sync job, in which each trainer must see the sequential model's weights, rows and totals.
Result Simulate(const Scenario& scenario, uint64_t seed, const Faults& faults,
                const std::optional<Crash>& crash = {});

}  // namespace gradwire::simulation
