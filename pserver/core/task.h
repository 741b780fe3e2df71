#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "common/optimizer/kernels.h"
#include "common/tensor/buffer_pool.h"

namespace gradwire::pserver {

// The arithmetic for a few blocks, or a piece of a checkpoint. It holds all that it touches, so any
// thread can run it while the step logic goes on.
struct Task {
  enum Kind { kSumSquares, kUpdate, kWrite };

  struct Part {
    uint32_t trainer;
    Floats values;
    float weight;
  };

  struct Item {
    // The block's position in its shard.
    size_t index = 0;
    size_t size = 0;
    // In trainer order. With none, there is nothing to compute.
    std::vector<Part> parts;

    // kUpdate. The old weights stay as they are, since a stream may still be sending them.
    UpdateRule rule;
    Floats weights;
    // Those that the rule needs are made if they are null.
    std::array<Floats, kMaxSlots> slots;
    // Otherwise they are updated in place.
    bool copies_slots = false;

    // Results.
    Floats new_weights;
    double sum_of_squares = 0;
    bool finite = true;
  };

  void Run();

  Kind kind = kUpdate;
  // The first trainer of those whose step it belongs to.
  uint32_t lane = 0;
  // Buffers are taken only when the task runs, so that waiting tasks cost no memory.
  BufferPool pool;
  std::vector<Item> items;
  // kWrite, which waits for the disk.
  std::function<absl::Status()> write;
  // Not OK if memory ran out, or the write failed.
  absl::Status status;
  // Which of the process's copies it is for, and which of that one's shards over time.
  uint32_t copy = 0;
  uint64_t shard = 0;
};

}  // namespace gradwire::pserver
