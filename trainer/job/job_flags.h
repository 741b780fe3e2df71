// The checks of a native trainer's options that need to know its models, data and devices.

#pragma once

#include "common/job/job_spec.h"

namespace gradwire {

// Describes the program that the options are for.
struct JobNeeds {
  // The options must name these, because the program has none of its own.
  bool model = true;
  bool data = true;
  // A local run has none.
  int pservers = 0;
};

// Runs CheckJobOptions and the native trainer's own checks. An error names the flag.
absl::Status ValidateJobOptions(const JobOptions& options, JobNeeds needs);

// OMP_NUM_THREADS, or else the cores divided among this many processes. For `main` to call.
int DefaultThreads(int processes);

// Whether the job's result does not depend on its cluster. Its rounding still depends on --threads,
// whose default is therefore 1.
bool HasFixedBits(const JobOptions& options);

}  // namespace gradwire
