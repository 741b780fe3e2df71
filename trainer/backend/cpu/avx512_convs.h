// Two kinds of convolution in which our own AVX-512 kernels beat oneDNN's. Each function returns
// null if the processor, the shape or the types do not suit it.

#pragma once

#include "trainer/backend/backend.h"

namespace gradwire::cpu {

// With a 1x1 kernel, as matrix products. oneDNN's weight gradients reach little over half of the
// processor's peak on those.
std::unique_ptr<Kernel> MakePointwiseConv(const ConvOp& op, const Signature& signature);

// With a 3x3 kernel and groups of 2, 4, 8 or 16 channels, as ResNeXt has. oneDNN works on one group
// at a time, which leaves most of a vector idle.
std::unique_ptr<Kernel> MakeGroupedConv(const ConvOp& op, const Signature& signature);

// Whether the processor has what those need for factors of this type, and the result has the type
// that they write. With AMX, oneDNN's bf16 is faster than any vector code.
bool Avx512Suits(const ConvOp& op, const Signature& signature);

}  // namespace gradwire::cpu
