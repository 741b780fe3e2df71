#pragma once

#include "common/job/job_options.h"
#include "gradwire/client.h"
#include "trainer/client/links.h"

namespace gradwire {

// Returns the job's options that the fields and `others` stand for. An error names the option.
absl::StatusOr<JobOptions> JobOptionsOf(const ClientOptions& options);

// These return the trainer's place in its job, with an access that is not loaded yet.
absl::StatusOr<SessionOptions> ClusterOf(const ClientOptions& options);
absl::StatusOr<SessionOptions> ClusterFromEnvironment();

}  // namespace gradwire
