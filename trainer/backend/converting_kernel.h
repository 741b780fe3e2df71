// Lets a kernel on the host that knows only float32 serve operands in bf16.

#pragma once

#include "trainer/backend/backend.h"

namespace gradwire {

// Copies `count` elements from float32 to bf16 or back, as `to_type` says.
using Convert = void (*)(const void* from, void* to, DType to_type, int64_t count);
void ConvertInOneLoop(const void* from, void* to, DType to_type, int64_t count);

// The same operands, with float32 in place of bf16.
Signature Widened(Signature signature);

// Runs `kernel`, which was made for `widened`, on operands that are as `actual` says. Those that
// differ go through scratch memory.
std::unique_ptr<Kernel> Converting(std::unique_ptr<Kernel> kernel, const Signature& widened,
                                   const Signature& actual, Convert convert);

}  // namespace gradwire
