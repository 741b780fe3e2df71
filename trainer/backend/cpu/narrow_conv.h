// The forward pass of a small convolution whose channels do not fill whole vectors. With AVX2,
// oneDNN's reaches half of the processor's peak on those.

#pragma once

#include "trainer/backend/backend.h"

namespace gradwire::cpu {

// Null if oneDNN does better.
std::unique_ptr<Kernel> MakeNarrowConv(const ConvOp& op);

}  // namespace gradwire::cpu
