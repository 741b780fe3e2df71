#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/base/payload.h"
#include "common/optimizer/updater.h"
#include "common/plan/codec.h"
#include "common/tensor/buffer_pool.h"
#include "proto/plan.pb.h"
#include "proto/state.pb.h"

namespace gradwire {

// One step's arithmetic for one block. It holds all that it touches, so any thread can do it.
struct BlockUpdate {
  struct Gradient {
    uint32_t trainer;
    ConstFloats values;
    float weight;
    Brackets brackets = {};
  };

  // The block, and its position in its partition.
  v1::Block block;
  size_t index = 0;
  // How this step treats the block, and the group of its optimizer if it has one.
  v1::TensorSpec::Rule kind = v1::TensorSpec::RULE_OPTIMIZE;
  uint32_t group = 0;
  // In order of slice. With none, there is nothing to compute.
  std::vector<Gradient> gradients;

  // Partition::BeginUpdate sets these. The optimizer's states are made if they are null.
  UpdateRule rule;
  Floats weights;
  std::array<Floats, kMaxSlots> slots;
  // Somebody may still read the states as they are, so the update must not change them in place.
  bool slots_are_shared = false;
  // On a pserver, the merged gradient is left in `kept_gradient`.
  bool keeps_gradient = false;
  // Set if the weights are to change only by what this encodes. `error` is what has been left out
  // before, or null, and is replaced.
  std::optional<BlockCodec> codec;
  Floats error;

  // The results. If one is not finite, `culprit` is the trainer whose gradient was not, if any.
  Floats new_weights;
  Floats kept_gradient;
  // With a codec: what has been added to the weights.
  std::optional<Payload::Chunk> change;
  double sum_of_squares = 0;
  bool finite = true;
  std::optional<uint32_t> culprit;
};

// Where a partition's blocks lie, and how they change there. A plane is one array of a block: its
// weights, or one of its optimizer's states.
class BlockMemory {
 public:
  virtual ~BlockMemory() = default;

  // Room for this many values, such as a gradient that is arriving.
  virtual absl::StatusOr<Floats> Allocate(size_t size) = 0;
  // A block's weights before anything is written. They are null if there are none yet.
  virtual Floats FirstWeights(const v1::Block& block) = 0;
  // A plane's values. Later writes and updates leave the result as it is, if they are told that the
  // states are shared.
  virtual absl::StatusOr<Payload> Read(const v1::Block& block, const Floats& plane) = 0;
  // Writes a valid page into its plane, which may be null and may be replaced.
  virtual absl::Status Write(const v1::Block& block, const v1::TensorPage& page,
                             const Payload& payload, Floats& plane) = 0;

  // Finds the sum of squares of each merged gradient.
  virtual absl::Status Measure(absl::Span<BlockUpdate> updates) = 0;
  // Merges the gradients, and finds the new weights and states.
  virtual absl::Status Apply(absl::Span<BlockUpdate> updates) = 0;
};

// A pserver's memory. New weights go into a fresh buffer, since a stream may still be sending the
// old ones, and a trainer on the host copies them from there. Several threads may measure and apply
// at once.
std::shared_ptr<BlockMemory> NewCopyOnWriteMemory(BufferPool pool);

// A local run's memory. The weights are the trainer's own `tensors`, which `updater` changes in
// place on the host or a GPU. Each update has one gradient at most, in the updater's memory.
std::shared_ptr<BlockMemory> NewInPlaceMemory(const v1::PserverProgram& program,
                                              const std::vector<float*>& tensors,
                                              std::unique_ptr<Updater> updater);

}  // namespace gradwire
