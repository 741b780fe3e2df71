#pragma once

#include <functional>

#include "trainer/data/sample_spec.h"
#include "trainer/executor/executor.h"
#include "trainer/job/reporter.h"

namespace gradwire {

// A pass over some data in order, each row once.
struct Inference {
  Executor& executor;
  const SampleSpec& spec;
  const DataSource& data;
  int64_t batch_size = 0;
  // Polled between batches.
  std::function<absl::Status()> interruption = absl::OkStatus;

  using Visit = std::function<absl::Status(const Batch&, const Executor::Result&)>;
  absl::Status ForEachBatch(Executor::Pass pass, const Visit& visit) const;

  absl::StatusOr<Scores> Evaluate() const;
};

// The first of the largest.
int64_t PredictedClass(absl::Span<const float> logits);

}  // namespace gradwire
