#pragma once

#include "trainer/backend/backend.h"

namespace gradwire {

// The most that rounding to bf16 changes a number, as a share of it: bf16 has 8 significant bits.
inline constexpr double kBFloat16Rounding = 0x1p-8;

// The reference back end, which also runs each kernel on `tested` with the same inputs, and fails
// the test if the results differ. So no error is carried from one kernel to the next, and the
// tolerance need not allow for what a whole program makes of a rounding:
//
// - Each tensor may be off by `tolerance` times its largest value, for its float32 sums.
// - An element that is stored in bf16 may also be off by kBFloat16Rounding times itself.
// - A convolution of bf16 may round to bf16 before it adds its bias, or widens its result.
//
// Every operand gets an allocation of its exact size, where a sanitizer sees an overrun that an
// arena would hide. `tested` must outlive the result.
std::unique_ptr<Backend> NewCheckingBackend(Backend& tested, double tolerance);

}  // namespace gradwire
