// The arithmetic of a step, for pservers and local runs alike. The instruction set is chosen at run
// time, and every one gives the same bits: there is no fused multiply-add, and no sum depends on
// the vector width.

#pragma once

#include "absl/types/span.h"
#include "common/optimizer/rules.h"

namespace gradwire {

// The merged gradient of `size` elements is the sum of weight * values, in this order and within
// their brackets. Not empty.
using Gradients = absl::Span<const WeightedGradient>;

// Merges and updates in one pass. Returns false if a new weight or state is NaN or infinite.
bool ApplyUpdate(const UpdateRule& rule, Gradients gradients, const UpdateBuffers& buffers);

// The same for scattered rows, each `width` weights and then as many of each state, or row-wise
// Adagrad's one sum. `gradient` has one row for each of them, and a null row is skipped.
bool ApplyToRows(const UpdateRule& rule, WeightedGradient gradient, absl::Span<float* const> rows,
                 size_t width);

// Writes the merged gradient times `scale`. `merged` may be the first gradient's own memory.
void Merge(Gradients gradients, float scale, absl::Span<float> merged);

// The sum of the merged gradient's squares.
double SumOfSquares(Gradients gradients, size_t size);

// Several times quicker than `SumOfSquares`, but its last digits depend on the processor.
double QuickSumOfSquares(absl::Span<const float> values);

bool AllFinite(absl::Span<const float> values);

}  // namespace gradwire
