#pragma once

#include "trainer/job/workload.h"

namespace gradwire {

// Computes the gradients of the data's first `rows` samples, with the executor's present weights
// and with made-up rows for the tables. Returns a fingerprint of their bits, which shows whether
// two trainers round alike. It also prepares the kernels, so that a trainer that joins a running
// job does not keep the others waiting for that.
//
// An error is left for the job's own steps to name, and gives 0.
uint64_t TrialStep(Executor& executor, const Workload& workload, int64_t rows);

}  // namespace gradwire
