#pragma once

#include <atomic>

#include "common/trace/time_split.h"
#include "trainer/client/checkpointer.h"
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
    Checkpointer& checkpointer;
    Reporter& reporter;
    TimeSplit& split;
    const v1::Plan& plan;
    // The job's steps that are done already, and all.
    int64_t steps_before = 0;
    int64_t total_steps = 0;
    int64_t max_rows = 0;
    bool relaxed = false;
    // Whether the device has its own memory, and whether each new block must be copied there.
    bool preloads = false;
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
  // Set if the trainers have agreed to stop before the end, after this step.
  std::optional<int64_t> stopped_at() const {
    return last_step_ < parts_.total_steps ? std::optional<int64_t>(last_step_) : std::nullopt;
  }

  // A report that could not be written makes a job with checkpoints stop after one.
  const absl::Status& report_error() const { return report_error_; }

 private:
  absl::StatusOr<bool> Choose(int64_t count, Batch& batch);
  bool WantsToStop() const;
  absl::Status RunSync();
  // Whether the next forward pass may begin while the step's last blocks are on their way.
  bool MayOverlap() const;
  absl::Status AwaitParameter(int parameter);
  // Ends the sync step that is open, if one is.
  absl::Status CloseStep();
  absl::Status RunRelaxed();
  // Waits until a relaxed part of the step after `before` may begin. False if it had better be
  // given back, since an earlier one may have lost its trainer.
  absl::StatusOr<bool> Admit(uint64_t before, uint64_t needed);
  absl::StatusOr<const Batch*> NextBatch();
  bool LoadsLate() const;
  // Starts the next batch on its way to the device, if the loader has it or `waits` for it.
  void PreloadNextBatch(bool waits);
  // Returns the sum of the losses.
  absl::StatusOr<double> Forward(const Batch& batch);
  // It also commits and pushes.
  absl::Status Backward(const Batch& batch, double loss_sum, v1::Commit commit);
  void Land(const v1::Block& block);
  absl::Status Refresh(uint64_t complete_steps);
  absl::StatusOr<v1::StepTotals> AwaitStep(TimeSplit::Phase phase, int64_t step);
  // Of a relaxed job's step.
  absl::Status TakeNews(const v1::StepTotals& totals);
  absl::Status Report(int64_t step, double loss_sum, uint64_t samples, double seconds,
                      std::optional<StepRecord::Staleness> staleness = {});
  // Returns the status of a report, unless a checkpoint should come first.
  absl::Status DeferError(const absl::Status& report);
  bool Pushes(int parameter) const;
  bool EvaluationIsDue() const;

  const Parts parts_;
  const JobOptions& options_ = parts_.request.options;
  const SessionOptions& cluster_ = parts_.request.cluster;
  int64_t step_ = parts_.steps_before;
  int64_t reported_ = step_;
  int64_t evaluated_ = step_;
  // A sync step that has been pushed and has not ended, and by parameter how many of its blocks are
  // still to come.
  std::optional<int64_t> open_step_;
  std::vector<int> awaited_blocks_;
  bool stopped_ = false;
  absl::Status report_error_;
  // The same, for the loader's thread.
  std::atomic<bool> report_has_failed_ = false;
  // The loader's thread sets it in a relaxed job.
  std::atomic<int64_t> last_step_ = parts_.total_steps;
  // Of a relaxed job: the part that was claimed last, and one to give back with the next claim.
  uint64_t claimed_ = 0;
  std::optional<uint64_t> returned_;
  // Since when the time counts toward the next report.
  double clock_ = 0;
  // Of the job, in the weights that this trainer has.
  uint64_t complete_steps_ = step_;
  std::unique_ptr<BatchLoader> loader_;
};

}  // namespace gradwire
