#pragma once

#include "tests/simulation/supervisor.h"

namespace gradwire::simulation {

// A relaxed job whose weights count the updates: each part adds 1 to its own element of a tensor
// and to its own row of a table, which are used in turn, and its number to a row that all share.
struct RelaxedJob {
  int pservers = 1;
  uint32_t trainers = 1;
  uint64_t steps = 0;
  uint64_t staleness = UINT64_MAX;
  // The trainers claim their parts, instead of counting their own steps.
  bool claims = true;
  bool clips = false;
  Troubles troubles;
  // There is a checkpoint after every third step.
  bool checkpoints = false;
  // A trainer that counts its own steps, and finishes after `early_steps` of them.
  std::optional<uint32_t> early_trainer;
  uint64_t early_steps = 0;
  // If set, a step has this many parts, however many trainers there are.
  std::optional<int> slices;

  uint32_t parts() const { return slices.value_or(trainers); }
  // How many steps the trainer makes if the job ends after `last_step`.
  uint64_t StepsOf(uint32_t trainer, uint64_t last_step) const {
    return std::min(last_step, trainer == early_trainer ? early_steps : steps);
  }
};

struct RelaxedResult : Result {
  // The most earlier steps of which any part was missing from the weights that a trainer read.
  uint64_t furthest_ahead = 0;
  // The largest staleness that the reports had.
  uint64_t reported_staleness = 0;
  // How many parts each trainer has trained. The last trainer is much the slowest.
  std::map<uint32_t, uint64_t> parts;
  // The step after which trainer 0 has checked the final weights, if it has.
  std::optional<uint64_t> concluded;
};

// It is a deviation if the final weights or the reports do not count each part exactly once, or
// if a checkpoint lacks the state of a trainer that counts its own steps.
RelaxedResult SimulateRelaxed(const RelaxedJob& job, uint64_t seed, const Faults& faults);

}  // namespace gradwire::simulation
