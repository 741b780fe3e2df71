#pragma once

#include "trainer/data/batches.h"
#include "trainer/job/batch_loader.h"
#include "trainer/job/recipe.h"
#include "trainer/job/train.h"
#include "trainer/job/workload.h"

namespace gradwire {

// A trainer's steps, in any mode, with the evaluations between epochs.
class Loop {
 public:
  // All must outlive it.
  struct Parts {
    const TrainRequest& request;
    const Workload& workload;
    const BatchOrder& order;
    const Recipe& recipe;
    Executor& executor;
    ParameterStore& store;
    Reporter& reporter;
    int64_t total_steps = 0;
    int64_t max_rows = 0;
    bool relaxed = false;
    // Whether the device needs its own copy of each new block.
    bool uploads = false;
  };

  explicit Loop(const Parts& parts) : parts_(parts) {}

  // Afterwards trainer 0 has the job's final weights.
  absl::Status Run();
  absl::Status Evaluate();
  // Returns once it uses the store no more, which has finished or been aborted.
  void StopLoading() {
    if (loader_ != nullptr) loader_->Settle();
  }

  // The job's step that this trainer is working on, or did last.
  int64_t step() const { return step_; }

 private:
  absl::StatusOr<bool> Choose(int64_t count, Batch& batch) const;
  absl::Status RunSync();
  absl::Status RunRelaxed();
  // Forward, backward and the store's step.
  absl::StatusOr<v1::StepTotals> Update(const Batch& batch, v1::Commit commit);
  absl::Status Refresh(uint64_t complete_steps);
  absl::StatusOr<v1::StepTotals> AwaitStep();
  // Of a relaxed job's step.
  absl::Status TakeNews(const v1::StepTotals& totals);
  absl::Status Report(int64_t step, double loss_sum, uint64_t samples, double seconds,
                      std::optional<StepRecord::Staleness> staleness = {});
  bool Pushes(int parameter) const;
  bool EvaluationIsDue() const;

  const Parts parts_;
  const JobOptions& options_ = parts_.request.options;
  const SessionOptions& cluster_ = parts_.request.cluster;
  int64_t step_ = 0;
  int64_t reported_ = 0;
  int64_t evaluated_ = 0;
  // Since when the time counts toward the next report.
  double clock_ = 0;
  // Of the job, in the weights that this trainer has.
  uint64_t complete_steps_ = 0;
  std::unique_ptr<BatchLoader> loader_;
};

}  // namespace gradwire
