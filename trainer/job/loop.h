#pragma once

#include "trainer/client/worker.h"
#include "trainer/data/batches.h"
#include "trainer/job/batch_loader.h"
#include "trainer/job/early_stop.h"
#include "trainer/job/recipe.h"
#include "trainer/job/share_sums.h"
#include "trainer/job/train.h"
#include "trainer/job/workload.h"

namespace gradwire {

// The native trainer's loop. It loads the parts that its Worker hands it, computes their gradients,
// reports the steps, and evaluates between epochs.
class Loop {
 public:
  // All must outlive it, and the Worker has started.
  struct Setup {
    const TrainRequest& request;
    const Workload& workload;
    const BatchOrder& order;
    const Recipe& recipe;
    Executor& executor;
    Worker& worker;
    Reporter& reporter;
    TimeSplit& split;
    int64_t total_steps = 0;
    int64_t max_rows = 0;
    // Whether the device has its own memory, and whether each new block must be copied there.
    bool preloads = false;
    bool uploads = false;
    // The sums of the trainer's slices lie in these buffers.
    BufferPool sums;
    // It is set while this trainer leads a job with --early_stop.
    std::optional<EarlyStop>& early_stop;
  };

  explicit Loop(const Setup& setup) : setup_(setup) {}

  // Trains until the job ends or pauses. At its end the lead has the final weights. Call it again
  // once the Worker has resumed.
  absl::Status Run();
  // Reports the state hashes that the Worker has got since the last call.
  absl::Status ReportHashes();
  // Takes this trainer's part in an evaluation, which the lead reports.
  absl::Status Evaluate();
  // Returns once the loader no longer uses the Worker, which has finished or been aborted.
  void StopLoading() { loader_.Settle(); }

  // The job's step that this trainer is working on, or did last.
  int64_t step() const { return step_; }
  // Whether a signal or a report that could not be written asks the job to stop.
  bool WantsToStop() const;
  // Whether a signal asks this trainer to leave, and there is another to go on.
  bool WantsToLeave() const;
  // The error of such a report, which a job with checkpoints returns only after it has taken one.
  const absl::Status& report_error() const { return report_error_; }

 private:
  // Picks the rows of the next part. It may run on the loader's thread.
  absl::StatusOr<size_t> Choose(Batches room);
  absl::StatusOr<Batches> NextBatches();
  BatchLoader::Setup LoaderSetup();
  // Starts the next batch on its way to the device, if the loader has it or `waits` for it.
  void PreloadNextBatch(bool waits);
  // Likewise starts the next part's rows on their way from --table_dir, once in a step.
  absl::Status PrefetchNextRows(bool waits);

  absl::Status Train(Batches batches);
  // Returns the sum of the losses.
  absl::StatusOr<double> Forward(const Batch& batch);
  // The factor for the gradients of a share that has these samples.
  float WeightOf(uint64_t samples) const;
  // Follows the last batch's forward pass. `losses` has each batch's sum.
  absl::Status Commit(Batches batches, absl::Span<const double> losses);
  // It also pushes each share that the batch at this position ends.
  absl::Status Backward(size_t batch, uint32_t slice);
  // Whether a slice contributes to a parameter, if it has samples.
  bool Contributes(int parameter, uint32_t slice) const;
  // Whether the next forward pass may begin while the step's last blocks are on their way.
  bool MayOverlap() const;
  absl::Status AwaitParameter(int parameter);
  // A block has new values on the host.
  void Land(const v1::Block& block);

  // Reports the steps that these totals tell of.
  absl::Status Report(const wire::StepTotals& totals);
  // Returns the status of a report, unless a checkpoint should come first.
  absl::Status DeferError(const absl::Status& report);
  bool EvaluationIsDue() const;
  // At an epoch's end, has all trainers learn whether --early_stop ends the job.
  absl::Status DecideOnEarlyStop();

  const Setup setup_;
  const JobOptions& options_ = setup_.request.options;
  const SessionOptions& cluster_ = setup_.request.cluster;
  Worker& worker_ = setup_.worker;
  // In ssp, a part that a slow trainer claimed early would hold up the others.
  const bool loads_late_ = !worker_.lockstep() && options_.mode == "ssp";
  int64_t step_ = worker_.view().steps();
  // The last step that was reported, and the last after which the model was evaluated.
  int64_t reported_ = step_;
  int64_t evaluated_ = step_;
  // While a forward pass overlaps the step before: how many blocks each parameter still awaits.
  std::vector<int> awaited_blocks_;
  // The first slice of the update, which always has samples, and whose running statistics count.
  uint32_t statistics_slice_ = 0;
  bool has_led_ = false;
  bool has_prefetched_rows_ = false;
  std::optional<uint64_t> eval_fingerprint_;
  absl::Status report_error_;
  // The time from which the next report counts.
  double clock_ = 0;
  ShareSums sums_{setup_.workload.program, setup_.sums};
  BatchLoader loader_{LoaderSetup()};
};

}  // namespace gradwire
