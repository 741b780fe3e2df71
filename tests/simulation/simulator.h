#pragma once

#include <optional>
#include <vector>

#include "tests/simulation/network.h"
#include "tests/simulation/scenario.h"

namespace gradwire::simulation {

struct Crash {
  bool pserver = false;
  uint32_t index = 0;
  absl::Duration at;
  // It stops with its connections open, as under SIGSTOP.
  bool freeze = false;
};

struct Result {
  // Nothing for a process that crashed, or that was still running long after every deadline.
  std::vector<std::optional<absl::Status>> pservers;
  std::vector<std::optional<absl::Status>> trainers;
  // The first time that a trainer saw other weights or totals than the sequential model's.
  std::string deviation;
};

// Runs the production step logic of every process of a job, started in any order, on one thread.
Result Simulate(const Scenario& scenario, uint64_t seed, const Faults& faults,
                const std::optional<Crash>& crash = {});

}  // namespace gradwire::simulation
