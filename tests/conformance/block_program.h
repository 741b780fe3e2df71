#pragma once

#include "proto/program.pb.h"

namespace gradwire {

// A residual block with a random choice of what the compiler fuses with its batch normalization: a
// gate, a residual and a ReLU, and readers that get in the way. Unless `fusable`, every value
// passes through a function that changes nothing, so that the same numbers are computed with no
// fusion.
v1::Program BlockProgram(uint32_t seed, bool fusable = true);

}  // namespace gradwire
