// What the native trainers of one job must have in common, and what its checkpoints must fit.

#pragma once

#include "common/job/job_spec.h"
#include "trainer/job/workload.h"

namespace gradwire {

// The source's own fingerprint, or else one of a few of its rows.
uint64_t FingerprintOf(const DataSource& data, const SampleSpec& spec);

// `executor` has the workload's initial weights.
JobAgreement DescribeJob(const JobOptions& options, const Workload& workload, Executor& executor,
                         int64_t total_steps);

// Adds what trainers need to compute the same bits for a slice of this many rows.
void AgreeOnRounding(const JobOptions& options, const Workload& workload, Executor& executor,
                     int64_t rows, JobAgreement& agreement);

}  // namespace gradwire
