#pragma once

#include "common/job/job_options.h"
#include "trainer/backend/cuda/plugin.h"

namespace gradwire {

// The flags that choose a device. An error names the flag.
absl::Status ValidateDevice(const JobOptions& options);

// For `--device=auto` the name also says why. `local_rank` counts the trainers of this machine.
absl::StatusOr<OpenedDevice> OpenDevice(const JobOptions& options, int local_rank);

}  // namespace gradwire
