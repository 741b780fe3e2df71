#pragma once

#include "common/job/job_options.h"
#include "gradwire/client.h"

namespace gradwire {

// Returns the job's options that the fields and `others` stand for. An error names the option.
absl::StatusOr<JobOptions> JobOptionsOf(const ClientOptions& options);

}  // namespace gradwire
