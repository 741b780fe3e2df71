#pragma once

#include "trainer/ops/graph.h"

namespace gradwire {

// Merges instructions of the forward pass, so that fewer tensors go through memory. It runs before
// the gradients are added, which are then fused too. These are merged:
//
// - A batch normalization with a gate, a residual and a ReLU, or with some of them in that order.
//   The mean over the pixels that feeds a squeeze-and-excitation gate is taken from the sums.
// - Arithmetic with a ReLU.
// - A matrix product with a function whose gradient needs only the function's output.
void Fuse(Graph& graph);

}  // namespace gradwire
