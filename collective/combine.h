#pragma once

#include "absl/types/span.h"
#include "collective/array.h"
#include "collective/scattered.h"

namespace gradwire::collective {

// The bitwise operations take no floats.
bool CanCombine(DType type, ReduceOp op);

// Reduces equally long `parts`, in their order, into `out`, which may be one of them.
//
// Integers wrap, except that a mean is exact and then rounded toward zero. The 16-bit floats are
// combined as float32 and rounded once. A NaN wins max and min. For bool, the sum, the mean and the
// max are "any", and the product and the min are "all".
void Combine(DType type, ReduceOp op, absl::Span<const Payload> parts, const Scattered& out);

}  // namespace gradwire::collective
