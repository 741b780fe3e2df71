#pragma once

#include <memory>
#include <vector>

#include "trainer/backend/backend.h"
#include "trainer/ops/graph.h"

namespace gradwire {

// A graph's kernels, the reverse pass over them, and where each tensor lies. It holds no memory.
struct Schedule {
  struct Place {
    enum Region { kNowhere, kInput, kParameter, kParameterGradient, kArena };

    Region region = kNowhere;
    // Which input or parameter, or the offset into the arena in floats.
    size_t index = 0;
  };

  // A value that several kernels read gets its later gradients in `term`, to be added to `sum`.
  struct Accumulation {
    Place sum;
    Place term;
    size_t count = 0;
  };

  struct Step {
    std::unique_ptr<Kernel> kernel;
    std::vector<Place> inputs;
    Place output;
    Place saved;

    // Nowhere if the kernel takes no part in the reverse pass.
    Place output_gradient;
    std::vector<Place> input_gradients;
    std::vector<Accumulation> accumulations;
    // After this kernel's Backward these have their whole gradient, and are read no more.
    std::vector<int> finished_parameters;
  };

  // In forward order.
  std::vector<Step> steps;
  Place output;
  Place output_gradient;
  Place scratch;
  // In floats.
  size_t arena_size = 0;
};

absl::StatusOr<Schedule> MakeSchedule(const Graph& graph, Backend& backend);

}  // namespace gradwire
