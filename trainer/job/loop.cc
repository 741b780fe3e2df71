#include "trainer/job/loop.h"

#include <algorithm>
#include <cmath>

#include "common/base/clock.h"
#include "common/base/random.h"
#include "trainer/job/evaluation.h"
#include "trainer/job/job_flags.h"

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
  return parts_.checkpointer.enabled() && !parts_.request.interruption().ok();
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

absl::Status Loop::RunSync() {
  while (true) {
    GW_ASSIGN_OR_RETURN(const Batch* batch, loader_->Next());
    if (batch == nullptr) return absl::OkStatus();
    step_ = batch->index + 1;
    v1::Commit commit;
    commit.set_stop(WantsToStop());
    GW_ASSIGN_OR_RETURN(const v1::StepTotals totals, Update(*batch, std::move(commit)));
    const double start = std::exchange(clock_, MonotonicSeconds());
    GW_RETURN_IF_ERROR(Report(step_, totals.loss_sum(), totals.samples(), clock_ - start));
    if (totals.stop()) {
      last_step_ = step_;
      return absl::OkStatus();
    }
    if (parts_.checkpointer.DueAt(step_)) GW_RETURN_IF_ERROR(parts_.checkpointer.Take(step_));
    GW_RETURN_IF_ERROR(parts_.checkpointer.Publish());
    if (!EvaluationIsDue()) continue;
    GW_RETURN_IF_ERROR(Evaluate());
    clock_ = MonotonicSeconds();
  }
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
    GW_ASSIGN_OR_RETURN(const Batch* batch, loader_->Next());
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
    GW_ASSIGN_OR_RETURN(const v1::StepTotals totals, Update(*batch, std::move(commit)));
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

absl::StatusOr<v1::StepTotals> Loop::Update(const Batch& batch, v1::Commit commit) {
  Executor& executor = parts_.executor;
  ParameterStore& store = parts_.store;
  // There, a part that a slow trainer claims early holds up the others.
  const bool loads_late = parts_.relaxed && options_.mode == "ssp";
  if (!loads_late) loader_->Prefetch();
  GW_ASSIGN_OR_RETURN(const Executor::Result result, executor.Forward(batch, Executor::kTrain));
  if (!std::isfinite(result.loss_sum)) {
    return Invalid("the loss is NaN or infinite at step ", step_,
                   "; check the data, or lower --lr");
  }
  // The loss is scaled by all the samples of the update, so the gradients need only be added.
  commit.set_weight(1);
  commit.set_samples(batch.step.rows);
  commit.set_loss_sum(result.loss_sum);
  *commit.mutable_hyperparameters() = parts_.recipe.HyperparametersAt(step_);
  for (int i = 0; i < parts_.workload.program.parameters_size(); ++i) {
    if (!Pushes(i)) commit.add_absent(i);
  }
  const bool has_tables = !parts_.workload.program.tables().empty();
  commit.set_rows(has_tables);
  store.Commit(std::move(commit));
  GW_RETURN_IF_ERROR(executor.Backward([&](int tensor, const float* values) {
    if (Pushes(tensor)) store.Push(tensor, values);
  }));
  if (has_tables) {
    GW_ASSIGN_OR_RETURN(std::vector<Rows> gradients, executor.RowGradients());
    store.PushRows(std::move(gradients));
  }
  if (loads_late) loader_->Prefetch();
  return AwaitStep();
}

absl::StatusOr<v1::StepTotals> Loop::AwaitStep() {
  if (!parts_.uploads) return parts_.store.AwaitStep(nullptr);
  return parts_.store.AwaitStep([this](const v1::Block& block) {
    parts_.executor.ParameterChanged(block.tensor(), block.offset(), block.size());
  });
}

absl::Status Loop::Refresh(uint64_t complete_steps) {
  // The last values may still be on their way to the device.
  GW_RETURN_IF_ERROR(parts_.executor.AwaitParameters());
  v1::Commit commit;
  commit.set_refresh(complete_steps);
  parts_.store.Commit(std::move(commit));
  GW_ASSIGN_OR_RETURN(const v1::StepTotals totals, AwaitStep());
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
  return parts_.reporter.Step({.step = step,
                               .epoch = parts_.order.EpochOf(step) + 1,
                               .loss = static_cast<float>(loss_sum / samples),
                               .lr = parts_.recipe.RateAt(step),
                               .samples = static_cast<int64_t>(samples),
                               .seconds = seconds,
                               .staleness = staleness});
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
  const absl::StatusOr<Scores> scores =
      Inference{parts_.executor, workload.spec, *workload.eval_data, parts_.max_rows,
                parts_.request.interruption}
          .Evaluate();
  if (absl::IsCancelled(scores.status()) && WantsToStop() && reported_ < parts_.total_steps)
    return absl::OkStatus();
  if (absl::IsCancelled(scores.status()) || absl::IsAborted(scores.status()))
    return scores.status();
  if (!scores.ok()) return Annotate(scores.status(), "evaluation data");
  const int64_t epoch = parts_.order.steps_per_epoch();
  const int64_t epochs =
      reported_ < parts_.total_steps ? reported_ / epoch : (reported_ + epoch - 1) / epoch;
  return parts_.reporter.Eval({reported_, epochs, *scores});
}

}  // namespace gradwire
