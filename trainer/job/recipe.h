// The optimizer and the learning rate that a job's options ask for.

#pragma once

#include "common/base/status.h"
#include "proto/plan.pb.h"
#include "trainer/job/job_options.h"

namespace gradwire {

// An error names the flag.
absl::Status ValidateRecipe(const JobOptions& options);

// `--lr`, or the optimizer's default.
float BaseRate(const JobOptions& options);

// At `step`, from 1, of `total_steps`. It is a pure function, so a step can be done again.
float RateAt(const JobOptions& options, int64_t step, int64_t total_steps);

v1::Hyperparameters HyperparametersOf(const JobOptions& options, float lr);

}  // namespace gradwire
