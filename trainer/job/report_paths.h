#pragma once

#include "common/base/status.h"
#include "trainer/job/job_options.h"

namespace gradwire {

// Refuses a --metrics, --trace or --profile that names another file of the job, however the two
// paths are spelled.
absl::Status ValidateReportPaths(const JobOptions& options);

}  // namespace gradwire
