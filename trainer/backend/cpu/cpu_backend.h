#pragma once

#include <memory>

#include "trainer/backend/backend.h"

namespace gradwire {

// oneDNN on `threads` threads. Use it from the thread that made it.
std::unique_ptr<Backend> NewCpuBackend(int threads);

// If not, the back end rounds to bf16 all the same, and multiplies in float32.
bool CpuMultipliesBFloat16();

}  // namespace gradwire
