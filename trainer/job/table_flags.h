// The flags that set something for each table: VALUE for all, or PATTERN=VALUE, with the last
// winning.

#pragma once

#include "common/base/status.h"
#include "common/job/job_options.h"
#include "proto/program.pb.h"

namespace gradwire {

// Their values alone. An error names the flag.
absl::Status ValidateTableFlags(const JobOptions& options);

// Writes them into the program's tables.
absl::Status ApplyTableFlags(const JobOptions& options, v1::Program& program);

}  // namespace gradwire
