#pragma once

#include <functional>

#include "trainer/data/batches.h"
#include "trainer/job/batch_loader.h"

namespace gradwire {

// Runs a model on the rows of some data, in order and with no training.
class Inference {
 public:
  struct Setup {
    // These three must outlive it.
    Executor& executor;
    const SampleSpec& spec;
    const DataSource& data;
    int64_t batch_size = 0;
    // Polled between batches.
    std::function<absl::Status()> interruption = absl::OkStatus;
  };

  explicit Inference(Setup setup);

  // It evaluates if the spec has labels, and otherwise predicts.
  using Visit = std::function<absl::Status(const Batch&, const Executor::Result&)>;
  absl::Status ForEachBatch(BatchPart rows, const Visit& visit);
  absl::Status ForEachBatch(const Visit& visit) {
    return ForEachBatch({0, setup_.data.size()}, visit);
  }

 private:
  size_t Choose(Batches room);

  const Setup setup_;
  // The rows that the loader has yet to take.
  BatchPart rest_;
  BatchLoader loader_;
};

}  // namespace gradwire
