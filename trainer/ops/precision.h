#pragma once

#include "trainer/ops/graph.h"

namespace gradwire {

// Turns a whole float32 graph into one for `--precision=bf16`:
//
// - Matrix products and convolutions read both factors in bf16, and write bf16. Their sums are
//   float32.
// - Another instruction writes bf16 if it reads any, except that sums, statistics, softmax, layer
//   normalization and the loss write float32.
// - What the host reads stays float32, and so do the weights' gradients.
void UseBFloat16(Graph& graph);

}  // namespace gradwire
