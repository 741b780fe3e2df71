// The engines that cuDNN's heuristics offer for a graph of operations.

#pragma once

#include <string>
#include <vector>

#include "trainer/backend/cuda/cudnn_descriptor.h"

namespace gradwire::cuda {

// One of cuDNN's implementations of a graph, with values chosen for its knobs, such as tile sizes.
struct CudnnEngine {
  // Reads what cuDNN says about an engine configuration.
  static absl::StatusOr<CudnnEngine> FromConfig(const Descriptor& config);

  // Makes an execution plan, and sets `workspace_bytes` to what that plan needs.
  absl::StatusOr<Descriptor> Plan(cudnnHandle_t handle);

  bool Has(cudnnBackendNumericalNote_t note) const;
  // For example "engine 67 (knobs 2=5 13=1; tensor cores; workspace 131 bytes)".
  std::string ToString() const;

  Descriptor config;
  // Its meaning differs between kinds of graph and between versions of cuDNN.
  int64_t index = 0;
  std::vector<cudnnBackendNumericalNote_t> notes;
  bool compiled_at_run_time = false;
  // For an engine that is compiled at run time, only Plan sets it.
  size_t workspace_bytes = 0;
};

// Returns the engines in the heuristic's order, without any that cuDNN fails to describe. Such a
// failure is an error only if no engine is left.
absl::StatusOr<std::vector<CudnnEngine>> RankEngines(const Descriptor& graph,
                                                     cudnnBackendHeurMode_t mode);

}  // namespace gradwire::cuda
