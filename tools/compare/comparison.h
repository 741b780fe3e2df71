#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/tensor/safetensors.h"

namespace gradwire {

// What one run left behind.
struct RunResult {
  // By step. A script need not give them.
  std::map<int64_t, std::optional<double>> losses;
  std::map<std::string, Tensor> weights;
  SavedTables tables;
  // The hash of its last state, if it is a run with --slices.
  std::optional<std::string> sliced_state;
};

// Reads the metrics and the model that a trainer wrote into `folder`.
absl::StatusOr<RunResult> ReadRunResult(const std::string& folder);

// Differences are absolute, and infinite where either side is not finite.
struct Comparison {
  struct Step {
    int64_t step;
    double local;
    double distributed;
    double difference;
  };
  struct Weights {
    std::string name;
    Shape shape;
    // The largest among its elements.
    double difference;
  };

  // There are tensors, but there are no steps if the runs gave no losses.
  std::vector<Step> steps;
  std::vector<Weights> tensors;
  double delta = 0;
  // Runs with --slices must have the same bits. Their state hashes also cover the optimizer.
  bool exact = false;
  bool same_state = true;

  const Step& worst_step() const;
  const Weights& worst_tensor() const;
  bool passed() const {
    return (steps.empty() || worst_step().difference <= delta) &&
           worst_tensor().difference <= delta && same_state;
  }
};

// Fails if the runs do not have the same steps and tensors, or have made no step. `delta` does not
// count for runs with --slices.
absl::StatusOr<Comparison> Compare(const RunResult& local, const RunResult& distributed,
                                   double delta);

}  // namespace gradwire
