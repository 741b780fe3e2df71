// What every back end is held to: the reference back end's results.

#pragma once

#include "tests/conformance/probe.h"

namespace gradwire {

// The random programs' seeds are below this.
inline constexpr uint32_t kPrograms = 500;

// Each of the three in turn, where it suits the program.
Loss LossFor(uint32_t seed, const v1::Program& program);

// With tensors so large that threads divide them, and reductions have several levels.
v1::Program LargeProgram();

// At several batch sizes, in training and prediction.
void ExpectConformance(const v1::Program& program, Loss loss, Backend& backend, float tolerance);

// On the random programs, the large one and `lenet`.
void ExpectConformance(Backend& backend);

}  // namespace gradwire
