#include "trainer/job/loop.h"

#include <algorithm>
#include <cmath>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/base/random.h"
#include "common/base/report.h"
#include "trainer/job/evaluation.h"

namespace gradwire {

absl::Status Loop::Run() {
  ReadRows read_ahead;
  if (parts_.relaxed && options_.mode == "async") {
    read_ahead = std::bind_front(&ParameterStore::ReadRows, &parts_.store);
  }
  GW_ASSIGN_OR_RETURN(
      loader_, BatchLoader::Create(parts_.executor, parts_.workload.spec, *parts_.workload.data,
                                   std::bind_front(&Loop::Choose, this), std::move(read_ahead)));
  clock_ = MonotonicSeconds();
  return parts_.relaxed ? RunRelaxed() : RunSync();
}

bool Loop::WantsToStop() const {
  return parts_.checkpointer.enabled() &&
         (report_has_failed_ || !parts_.request.interruption().ok());
}

// Perhaps on the loader's thread.
absl::StatusOr<bool> Loop::Choose(int64_t count, Batch& batch) {
  uint64_t index = parts_.steps_before + count, done = index, place = cluster_.trainer;
  if (parts_.relaxed) {
    v1::Claim claim;
    if (returned_) claim.set_returned(*returned_);
    returned_.reset();
    claim.set_stop(WantsToStop());
    GW_ASSIGN_OR_RETURN(const v1::Answer answer, parts_.store.Claim(claim));
    if (answer.has_stop_after())
      last_step_ = std::min<uint64_t>(parts_.total_steps, answer.stop_after());
    index = claimed_ = answer.part();
    done = index / cluster_.trainers;
    place = index % cluster_.trainers;
  }
  if (done >= static_cast<uint64_t>(last_step_)) return false;
  const int64_t step = done + 1, size = parts_.order.SizeOf(step);
  const BatchPart part = PartOf(size, place, cluster_.trainers);
  const uint64_t key = RandomAt(~options_.seed, index + 1);
  batch.index = index;
  batch.step = parts_.relaxed ? StepInfo{key, 0, part.size, part.size}
                              : StepInfo{key, part.first, part.size, size};
  batch.rows.resize(part.size);
  for (int64_t i = 0; i < part.size; ++i) batch.rows[i] = parts_.order.RowOf(step, part.first + i);
  return true;
}

absl::StatusOr<const Batch*> Loop::NextBatch() {
  const TimeSplit::Scope scope(parts_.split, TimeSplit::kData, "data", 0);
  return loader_->Next();
}

void Loop::PreloadNextBatch(bool waits) {
  if (!parts_.preloads) return;
  if (waits) {
    const TimeSplit::Scope scope(parts_.split, TimeSplit::kData, "data", 0);
    loader_->Settle();
  }
  if (Batch* batch = loader_->Peek()) parts_.executor.Preload(*batch);
}

absl::Status Loop::RunSync() {
  while (!stopped_) {
    const absl::StatusOr<const Batch*> next = NextBatch();
    const Batch* batch = next.value_or(nullptr);
    if (batch != nullptr) step_ = batch->index + 1;
    const absl::StatusOr<double> loss_sum = batch != nullptr ? Forward(*batch) : 0.0;
    // What the step before brings comes first, as it would with no overlap.
    GW_RETURN_IF_ERROR(CloseStep());
    // Even if the job stops now, since the others may be waiting in this pass's collectives.
    GW_RETURN_IF_ERROR(loss_sum.status());
    if (stopped_ || batch == nullptr) return next.status();
    // Blocks that came after the pass may still be on their way to the device.
    if (parts_.uploads) GW_RETURN_IF_ERROR(parts_.executor.AwaitParameters());

    v1::Commit commit;
    commit.set_stop(WantsToStop());
    GW_RETURN_IF_ERROR(Backward(*batch, *loss_sum, std::move(commit)));
    open_step_ = step_;
    if (MayOverlap()) {
      awaited_blocks_.assign(parts_.plan.trainer().tensors_size(), 0);
      for (const v1::Block& block : parts_.plan.trainer().blocks())
        ++awaited_blocks_[block.tensor()];
      continue;
    }
    GW_RETURN_IF_ERROR(CloseStep());
    if (stopped_ || !EvaluationIsDue()) continue;
    GW_RETURN_IF_ERROR(Evaluate());
    clock_ = MonotonicSeconds();
  }
  return absl::OkStatus();
}

// Every trainer decides alike, since a forward pass may have collectives. Rows are read between two
// steps, a replica may still need the statistics that the pass overwrites, and an epoch's end may
// bring an evaluation.
bool Loop::MayOverlap() const {
  return !cluster_.endpoints.empty() && parts_.workload.program.tables().empty() &&
         options_.replicas.value_or(1) == 1 && step_ % parts_.order.steps_per_epoch() != 0;
}

absl::Status Loop::AwaitParameter(int parameter) {
  if (!open_step_) return absl::OkStatus();
  bool open = true;
  if (awaited_blocks_[parameter] > 0) {
    const TimeSplit::Scope scope(parts_.split, TimeSplit::kCommunication, "communication",
                                 *open_step_);
    while (open && awaited_blocks_[parameter] > 0) {
      GW_ASSIGN_OR_RETURN(open, parts_.store.AwaitBlocks([this](const v1::Block& block) {
        --awaited_blocks_[block.tensor()];
        Land(block);
      }));
    }
  }
  return open ? absl::OkStatus() : CloseStep();
}

absl::Status Loop::CloseStep() {
  if (!open_step_) return absl::OkStatus();
  const int64_t step = *open_step_;
  open_step_.reset();
  GW_ASSIGN_OR_RETURN(const v1::StepTotals totals, AwaitStep(TimeSplit::kCommunication, step));
  parts_.split.EndStep(totals.busy_seconds());
  const double start = std::exchange(clock_, MonotonicSeconds());
  GW_RETURN_IF_ERROR(Report(step, totals.loss_sum(), totals.samples(), clock_ - start));
  if (totals.stop()) {
    last_step_ = step;
    stopped_ = true;
    return absl::OkStatus();
  }
  if (parts_.checkpointer.DueAt(step)) {
    const TimeSplit::Scope scope(parts_.split, TimeSplit::kWaiting, "checkpoint", step);
    GW_RETURN_IF_ERROR(parts_.checkpointer.Take(step));
  }
  return parts_.checkpointer.Publish();
}

absl::StatusOr<bool> Loop::Admit(uint64_t before, uint64_t needed) {
  // No part passes a checkpoint, so that it is one cut.
  const std::optional<uint64_t> checkpoint = parts_.checkpointer.DueAt(before);
  needed = std::max(needed, checkpoint.value_or(0));
  if (complete_steps_ < needed) GW_RETURN_IF_ERROR(Refresh(needed));
  if (complete_steps_ < needed) {
    returned_ = claimed_;
    return false;
  }
  if (checkpoint) GW_RETURN_IF_ERROR(parts_.checkpointer.Take(*checkpoint));
  GW_RETURN_IF_ERROR(parts_.checkpointer.Publish());
  return true;
}

absl::Status Loop::RunRelaxed() {
  const uint64_t bound =
      options_.mode == "ssp" ? options_.staleness.value_or(kDefaultStaleness) : UINT64_MAX;
  while (true) {
    GW_ASSIGN_OR_RETURN(const Batch* batch, NextBatch());
    if (batch == nullptr && cluster_.trainer != 0) return absl::OkStatus();
    if (batch == nullptr) {
      GW_RETURN_IF_ERROR(Refresh(last_step_));
      if (complete_steps_ >= static_cast<uint64_t>(last_step_)) return absl::OkStatus();
      returned_ = claimed_;
      continue;
    }
    const uint64_t before = batch->index / cluster_.trainers;
    step_ = before + 1;
    GW_ASSIGN_OR_RETURN(const bool admitted, Admit(before, StepsNeededFor(step_, bound)));
    if (!admitted) continue;
    v1::Commit commit;
    commit.set_part(batch->index);
    commit.set_staleness(before - std::min(before, complete_steps_));
    GW_ASSIGN_OR_RETURN(const double loss_sum, Forward(*batch));
    GW_RETURN_IF_ERROR(Backward(*batch, loss_sum, std::move(commit)));
    GW_ASSIGN_OR_RETURN(const v1::StepTotals totals, AwaitStep(TimeSplit::kCommunication, step_));
    parts_.split.EndStep(totals.busy_seconds());
    GW_RETURN_IF_ERROR(TakeNews(totals));
    if (!EvaluationIsDue()) continue;
    GW_RETURN_IF_ERROR(Evaluate());
    // The others have gone on meanwhile.
    loader_->ForgetRows();
    GW_RETURN_IF_ERROR(Refresh(0));
  }
}

// In a sync step trainer 0 always has samples, and its statistics win.
bool Loop::Pushes(int parameter) const {
  return parts_.executor.Contributes(parameter) &&
         (cluster_.trainer == 0 || parts_.relaxed ||
          parts_.workload.program.parameters(parameter).role() != v1::Parameter::STATISTIC);
}

// There, a part that a slow trainer claims early holds up the others.
bool Loop::LoadsLate() const { return parts_.relaxed && options_.mode == "ssp"; }

absl::StatusOr<double> Loop::Forward(const Batch& batch) {
  if (!LoadsLate()) loader_->Prefetch();
  const TimeSplit::Scope scope(parts_.split, TimeSplit::kCompute, "forward", step_);
  Executor::BeforeUse before_use;
  if (open_step_) before_use = std::bind_front(&Loop::AwaitParameter, this);
  GW_ASSIGN_OR_RETURN(const Executor::Result result,
                      parts_.executor.Forward(batch, Executor::kTrain, before_use));
  if (std::isfinite(result.loss_sum)) return result.loss_sum;
  return Invalid("the loss is NaN or infinite at step ", step_, "; check the data, or lower --lr");
}

absl::Status Loop::Backward(const Batch& batch, double loss_sum, v1::Commit commit) {
  Executor& executor = parts_.executor;
  ParameterStore& store = parts_.store;
  const TimeSplit::Scope scope(parts_.split, TimeSplit::kCompute, "backward", step_);
  commit.set_busy_seconds(parts_.split.TakeBusySeconds());
  // The loss is scaled by all the samples of the update, so the gradients need only be added.
  commit.set_weight(1);
  commit.set_samples(batch.step.rows);
  commit.set_loss_sum(loss_sum);
  *commit.mutable_hyperparameters() = parts_.recipe.HyperparametersAt(step_);
  for (int i = 0; i < parts_.workload.program.parameters_size(); ++i) {
    if (!Pushes(i)) commit.add_absent(i);
  }
  const bool has_tables = !parts_.workload.program.tables().empty();
  commit.set_rows(has_tables);
  store.Commit(std::move(commit));
  PreloadNextBatch(false);
  GW_RETURN_IF_ERROR(executor.Backward([&](int tensor, const float* values, size_t ready) {
    if (Pushes(tensor)) store.PushPart(tensor, values, ready);
  }));
  if (has_tables) {
    GW_ASSIGN_OR_RETURN(std::vector<Rows> gradients, executor.RowGradients());
    store.PushRows(std::move(gradients));
  }
  if (LoadsLate()) loader_->Prefetch();
  // A relaxed job's loader may be waiting for the pservers.
  PreloadNextBatch(!parts_.relaxed);
  return absl::OkStatus();
}

void Loop::Land(const v1::Block& block) {
  if (parts_.uploads)
    parts_.executor.ParameterChanged(block.tensor(), block.offset(), block.size());
}

absl::StatusOr<v1::StepTotals> Loop::AwaitStep(TimeSplit::Phase phase, int64_t step) {
  const TimeSplit::Scope scope(parts_.split, phase, parts_.split.NameOfWait(phase), step);
  if (!parts_.uploads) return parts_.store.AwaitStep(nullptr);
  return parts_.store.AwaitStep(std::bind_front(&Loop::Land, this));
}

absl::Status Loop::Refresh(uint64_t complete_steps) {
  // The last values may still be on their way to the device.
  GW_RETURN_IF_ERROR(parts_.executor.AwaitParameters());
  v1::Commit commit;
  commit.set_refresh(complete_steps);
  parts_.store.Commit(std::move(commit));
  GW_ASSIGN_OR_RETURN(const v1::StepTotals totals, AwaitStep(TimeSplit::kWaiting, step_));
  return TakeNews(totals);
}

absl::Status Loop::TakeNews(const v1::StepTotals& totals) {
  complete_steps_ = totals.complete_steps();
  if (totals.reports().empty()) return absl::OkStatus();
  const double start = std::exchange(clock_, MonotonicSeconds());
  for (const v1::StepReport& report : totals.reports()) {
    const StepRecord::Staleness staleness{int64_t(report.staleness()), int64_t(report.updates()),
                                          int64_t(report.missed_updates())};
    const int64_t step =
        std::clamp<uint64_t>(report.step(), 1, std::max<int64_t>(1, parts_.total_steps));
    GW_RETURN_IF_ERROR(Report(step, report.loss_sum(), report.samples(),
                              (clock_ - start) / totals.reports_size(), staleness));
  }
  return absl::OkStatus();
}

absl::Status Loop::Report(int64_t step, double loss_sum, uint64_t samples, double seconds,
                          std::optional<StepRecord::Staleness> staleness) {
  reported_ = step;
  return DeferError(parts_.reporter.Step({.step = step,
                                          .epoch = parts_.order.EpochOf(step) + 1,
                                          .loss = static_cast<float>(loss_sum / samples),
                                          .lr = parts_.recipe.RateAt(step),
                                          .samples = static_cast<int64_t>(samples),
                                          .seconds = seconds,
                                          .staleness = staleness}));
}

absl::Status Loop::DeferError(const absl::Status& report) {
  if (report.ok() || !parts_.checkpointer.enabled()) return report;
  if (report_has_failed_.exchange(true)) return absl::OkStatus();
  Log(absl::StrCat(report.message(), "; stopping after a checkpoint"));
  report_error_ = report;
  return absl::OkStatus();
}

bool Loop::EvaluationIsDue() const {
  const int64_t epoch = parts_.order.steps_per_epoch();
  return parts_.workload.eval_data && reported_ < parts_.total_steps &&
         reported_ / epoch > evaluated_ / epoch;
}

absl::Status Loop::Evaluate() {
  const Workload& workload = parts_.workload;
  if (!workload.eval_data) return absl::OkStatus();
  evaluated_ = reported_;
  const TimeSplit::Scope scope(parts_.split, TimeSplit::kOutside, "evaluation", reported_);
  const absl::StatusOr<Scores> scores =
      Inference{parts_.executor, workload.spec, *workload.eval_data, parts_.max_rows,
                parts_.request.interruption}
          .Evaluate();
  if (absl::IsCancelled(scores.status()) && WantsToStop() && reported_ < parts_.total_steps)
    return absl::OkStatus();
  if (absl::IsCancelled(scores.status()) || absl::IsAborted(scores.status()))
    return scores.status();
  if (!scores.ok()) return Annotate(scores.status(), "evaluation data");
  GW_RETURN_IF_ERROR(CheckMappedFiles());
  const int64_t epoch = parts_.order.steps_per_epoch();
  const int64_t epochs =
      reported_ < parts_.total_steps ? reported_ / epoch : (reported_ + epoch - 1) / epoch;
  return DeferError(parts_.reporter.Eval({reported_, epochs, *scores}));
}

}  // namespace gradwire
