// What every back end is held to: the reference back end's results.

#pragma once

#include "tests/conformance/probe.h"

namespace gradwire {

// The seeds of the suite's programs are below this.
inline constexpr uint32_t kPrograms = 572;
// How far float32 results may be from the reference's, as a share of a tensor's largest value.
inline constexpr float kTolerance = 1e-5;

// A RandomProgram, or for every eighth seed a BlockProgram.
v1::Program SuiteProgram(uint32_t seed);

// Each of the three in turn, where it suits the program.
Loss LossFor(uint32_t seed, const v1::Program& program);

// With tensors so large that threads divide them, and reductions have several levels.
v1::Program LargeProgram();

// Compares a whole program in float32, at several batch sizes, in training and prediction.
void ExpectConformance(const v1::Program& program, Loss loss, Backend& backend, float tolerance);

// Compares each of its kernels apart, as checking_backend.h says.
void ExpectEachKernelConforms(const v1::Program& program, Loss loss, Backend& backend,
                              DType precision, float tolerance = kTolerance);

// The same two on the first `programs` of the suite, the large one and `lenet`. A program that
// fails does not stop the rest, and is named.
void ExpectConformance(Backend& backend, uint32_t programs = kPrograms);
void ExpectEachKernelConforms(Backend& backend, DType precision, uint32_t programs = kPrograms,
                              float tolerance = kTolerance);

}  // namespace gradwire
