#pragma once

#include "common/job/job_options.h"
#include "tools/bench/timing.h"
#include "trainer/client/session.h"

namespace gradwire {

struct SparseBench {
  int64_t rows = 10'000'000;
  int64_t width = 16;
  // In each trainer's batch.
  int64_t ids = int64_t{26} * 4096;
  // The exponent of the ids' distribution, or 0 for a uniform one.
  double zipf = 1.1;
  // Of these, the optimizer, the rate and the mode count.
  JobOptions job = {.optimizer = "adagrad", .lr = 1e-6f, .mode = "async"};
};

// Fills a table by training on each id once. Then each step deduplicates a batch of ids, pulls
// their rows, spreads them over the batch, and pushes the merged gradient of half their sum of
// squares.
absl::StatusOr<Figures> RunSparseBench(const SparseBench& bench, const Timing& timing,
                                       const SessionOptions& cluster,
                                       const collective::Group& world);

}  // namespace gradwire
