#pragma once

#include "trainer/ops/graph.h"

namespace gradwire {

// Turns a whole float32 graph into one for `--precision=bf16`:
//
// - Matrix products and convolutions read both factors in bf16, and write bf16. Their sums are
//   float32.
// - Another instruction of the forward pass writes bf16 if all that it reads is bf16. So, as under
//   PyTorch's autocast, adding bf16 to float32 rounds neither a large input nor a mask away. One of
//   the reverse pass writes bf16 if it reads any.
// - Reductions, statistics, softmax, layer normalization and the loss always write float32.
// - What the host reads stays float32, and so do the weights' gradients.
void UseBFloat16(Graph& graph);

}  // namespace gradwire
