#pragma once

#include <vector>

#include "absl/time/time.h"

namespace gradwire::pserver {

// Keeps count of how long each trainer works on a step, and finds those that are much slower than
// the rest.
class StragglerDetector {
 public:
  struct Trainer {
    uint64_t steps = 0;
    double seconds = 0;
    bool straggler = false;
  };

  struct Warning {
    uint32_t trainer;
    // The seconds that it works on a step, and the median of all trainers' seconds.
    double seconds;
    double usual_seconds;
  };

  StragglerDetector(uint32_t trainers, absl::Time now)
      : totals_(trainers), judged_(trainers), verdicts_(trainers), judged_at_(now) {}

  void Record(uint32_t trainer, float busy_seconds);
  // Every few seconds, judges the steps since the last time. A lasting straggler is named ever more
  // rarely.
  std::vector<Warning> Review(absl::Time now);

  const Trainer& operator[](uint32_t trainer) const { return totals_[trainer]; }

 private:
  std::vector<Trainer> totals_;
  // The totals at the last review, and how often each trainer has been found slow.
  std::vector<Trainer> judged_;
  std::vector<uint64_t> verdicts_;
  absl::Time judged_at_;
};

}  // namespace gradwire::pserver
