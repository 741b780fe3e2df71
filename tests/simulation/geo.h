#pragma once

#include "tests/simulation/geo_scenario.h"
#include "tests/simulation/supervisor.h"

namespace gradwire::simulation {

struct GeoJob {
  Faults faults;
  Troubles troubles;
  uint32_t replicas = 1;
  // There is a checkpoint after every third step, or with some seeds by the clock.
  bool checkpoints = false;
  // What the disk has at the start.
  Volume volume;
};

struct GeoResult : Result {
  // The steps with which trainers have ended, and the lead's weights and rows after the last step.
  std::set<uint64_t> last_steps;
  std::optional<std::vector<float>> values;
  // When the last trainer first had weights.
  absl::Duration began;
  // How often the lead has begun, and how often from a checkpoint.
  int starts = 0;
  int restores = 0;
  Volume volume;
};

// Unless the scenario is steady, each trainer must see the sequential model's weights, rows and
// losses. In any job all trainers must end with the same.
GeoResult SimulateGeo(const GeoScenario& scenario, uint64_t seed, const GeoJob& job = {});

}  // namespace gradwire::simulation
