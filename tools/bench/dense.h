#pragma once

#include "common/job/job_options.h"
#include "tools/bench/timing.h"
#include "trainer/client/session.h"

namespace gradwire {

// Each step pushes a gradient of `bytes`, has the pservers apply SGD, and gets the new values. Of
// `job`, the mode, the transport, the block size and the compression count.
absl::StatusOr<Figures> RunDenseBench(int64_t bytes, const JobOptions& job, const Timing& timing,
                                      const SessionOptions& cluster,
                                      const collective::Group& world);

}  // namespace gradwire
