// A convolution's backward passes for a gradient that is mostly zeros, as it is below a max pool.
// They do work only for the rest.

#pragma once

#include "trainer/backend/backend.h"

namespace gradwire::cpu {

// The scratch floats that it needs, or 0 if the shape does not suit it.
size_t SparseConvScratch(const ConvOp& op);

// For a shape that suits it. Returns false, and does nothing, if the gradient has too few zeros.
bool RunSparseConv(const ConvOp& op, const KernelArgs& args);

}  // namespace gradwire::cpu
