#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "trainer/backend/backend.h"
#include "trainer/ops/graph.h"

namespace gradwire {

// A graph's kernels, and where its temporary buffers lie in one arena. Buffers that are never alive
// at the same time share their place. It holds no memory, and counts in floats.
struct Schedule {
  // Of a kernel's calls. The first is slower than the rest, and counts only while it is alone.
  struct Timing {
    void Add(double more) { seconds = ++calls <= 2 ? more : seconds + more; }
    double mean() const { return seconds / std::max<int64_t>(1, calls - 1); }

    int64_t calls = 0;
    double seconds = 0;
  };

  struct Step {
    std::unique_ptr<Kernel> kernel;
    Signature signature;
    size_t scratch = 0;
    // After it these have their whole contribution, and are read no more.
    std::vector<int> finished_parameters;
    Timing timing;
  };

  Graph graph;
  // One for each instruction.
  std::vector<Step> steps;
  // One for each buffer.
  std::vector<size_t> offsets;
  size_t arena_size = 0;
};

absl::StatusOr<Schedule> MakeSchedule(Graph graph, Backend& backend);

}  // namespace gradwire
