#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "common/optimizer/rules.h"
#include "common/tensor/host_memory.h"

namespace gradwire {

// Applies a local job's dense updates in the memory where its weights, gradients and optimizer
// state lie: the host's, or a GPU's. Every Updater gives the bits of kernels.h. Each call has
// finished its work when it returns.
class Updater {
 public:
  // One block of a tensor. Its pointers are into the updater's memory.
  struct Block {
    // Null if the gradient simply replaces the weights, as a running statistic's does.
    const UpdateRule* rule = nullptr;
    WeightedGradient gradient;
    // The new weights replace the old.
    UpdateBuffers buffers;
  };

  virtual ~Updater() = default;

  virtual absl::StatusOr<Floats> AllocateZeros(size_t count) = 0;
  // The values on the host, until the next call.
  virtual absl::StatusOr<absl::Span<const float>> Read(const float* values, size_t count) = 0;
  // Sets the values to what `fill` writes into host memory.
  virtual absl::Status Write(float* values, size_t count,
                             const std::function<void(float*)>& fill) = 0;

  // SumOfSquares of each block's gradient. The rules are not read.
  virtual absl::StatusOr<std::vector<double>> SumsOfSquares(absl::Span<const Block> blocks) = 0;
  // Returns the first block in which a rule has given a weight or a state that is not finite.
  virtual absl::StatusOr<std::optional<size_t>> Apply(absl::Span<const Block> blocks) = 0;
};

}  // namespace gradwire
