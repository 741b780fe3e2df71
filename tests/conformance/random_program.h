#pragma once

#include "proto/program.pb.h"

namespace gradwire {

// A small valid program over a few random operators with random attributes. Every float in it
// depends on a parameter, and every parameter has stored values.
v1::Program RandomProgram(uint32_t seed);

}  // namespace gradwire
