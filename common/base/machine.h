// What this process may use of the machine that it runs on.

#pragma once

#include <cstdint>

namespace gradwire {

// The processors in this process's affinity mask, or its control group's quota if that is less.
int UsableCores();

// Physical memory, or less if this process's control group or its `ulimit` allows less.
uint64_t UsableMemoryBytes();

// From the system's entropy, and never 0.
uint64_t RandomId();

}  // namespace gradwire
