#pragma once

#include "trainer/client/runtime.h"

namespace gradwire {

// The Runtime of a real process. Each session gets a thread and gRPC streams.
Runtime& SystemRuntime();

}  // namespace gradwire
