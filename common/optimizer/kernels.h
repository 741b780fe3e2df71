// The arithmetic of a step, for pservers and local runs alike. The instruction set is chosen at run
// time, and every one gives the same bits: there is no fused multiply-add, and no sum depends on
// the vector width.

#pragma once

#include <cstddef>

#include "absl/types/span.h"

namespace gradwire {

struct WeightedGradient {
  const float* values;
  float weight;
};

// The merged gradient of `size` elements is the sum of weight * values, in this order. Not empty.
using Gradients = absl::Span<const WeightedGradient>;

struct SgdRule {
  float lr = 0;
  float momentum = 0;
  bool nesterov = false;
  float weight_decay = 0;
  // Multiplies the merged gradient, to clip it.
  float scale = 1;
};

struct SgdBuffers {
  const float* weights = nullptr;
  // May be `weights`.
  float* new_weights = nullptr;
  // Updated in place, and zero before its first step. Unused if the momentum is 0.
  float* velocity = nullptr;
  size_t size = 0;
};

// Merges and updates in one pass. Returns false if a new weight is NaN or infinite.
bool ApplySgd(const SgdRule& rule, Gradients gradients, const SgdBuffers& buffers);

// Of the merged gradient.
double SumOfSquares(Gradients gradients, size_t size);

bool AllFinite(absl::Span<const float> values);

}  // namespace gradwire
