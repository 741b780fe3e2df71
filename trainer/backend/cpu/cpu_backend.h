#pragma once

#include <memory>

#include "trainer/backend/backend.h"

namespace gradwire {

// oneDNN on `threads` threads. Use it from the thread that made it.
std::unique_ptr<Backend> NewCpuBackend(int threads);

}  // namespace gradwire
