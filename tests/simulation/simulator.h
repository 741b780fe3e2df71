#pragma once

#include "tests/simulation/scenario.h"
#include "tests/simulation/supervisor.h"

namespace gradwire::simulation {

struct SyncJob {
  Faults faults;
  Troubles troubles;
  uint32_t replicas = 1;
  // There is a checkpoint after every other step, or with some seeds by the clock.
  bool checkpoints = false;
  // The trainers are scripts, which resume only from checkpoints.
  bool scripts = false;
  // In a scenario with slices, the job begins with this many trainers.
  uint32_t trainers = 1;
};

struct SyncResult : Result {
  // The lead has seen the last weights and rows.
  bool reached_the_end = false;
  // When the last trainer first had weights.
  absl::Duration began;
  // How often the lead has begun behind what it had seen, before it had seen the end, and how
  // often from a checkpoint.
  int rollbacks = 0;
  int restores = 0;
  // How often a replica has caught up, and a damaged checkpoint was passed over.
  int resyncs = 0;
  int damages = 0;
  // How often a pserver has waited for rows on disk, and whether an increment is left at the end.
  int disk_reads = 0;
  bool has_increment = false;
  // The steps with which trainers have ended, and that of the newest checkpoint.
  std::set<uint64_t> last_steps;
  std::optional<uint64_t> last_checkpoint;
  // The state hashes that the leads have got, by step.
  std::map<uint64_t, std::set<uint64_t>> hashes;
};

// Each trainer must see the sequential model's weights, rows and totals, and no checkpoint that has
// been published may turn out damaged or be passed over.
SyncResult Simulate(const Scenario& scenario, uint64_t seed, const SyncJob& job = {});

}  // namespace gradwire::simulation
