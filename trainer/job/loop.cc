#include "trainer/job/loop.h"

#include <algorithm>
#include <cmath>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/base/outcome.h"
#include "common/base/random.h"
#include "common/base/report.h"
#include "trainer/job/agreement.h"
#include "trainer/job/evaluation.h"

namespace gradwire {

absl::Status Loop::Run() {
  Worker::Listener listener{.on_totals = std::bind_front(&Loop::Report, this)};
  if (setup_.uploads) {
    // The last values may still be on their way to the device.
    listener.before_commit = [this] { return setup_.executor.AwaitParameters(); };
    listener.on_block = std::bind_front(&Loop::Land, this);
  }
  worker_.Listen(std::move(listener));
  GW_RETURN_IF_ERROR(loader_.Begin(worker_.PartAt(0).slices.count,
                                   PartOf(setup_.order.SizeOf(1), 0, worker_.slice_count()).size));
  // A trainer that takes over the lead has nothing to say of the steps before.
  step_ = worker_.counts().steps;
  if (!std::exchange(has_led_, worker_.leads())) reported_ = evaluated_ = step_;
  GW_RETURN_IF_ERROR(DecideOnEarlyStop());
  if (clock_ == 0) clock_ = MonotonicSeconds();

  for (bool goes_on = true; goes_on && !worker_.has_ended();) {
    const absl::StatusOr<Batches> batch = NextBatches();
    if (batch.ok() && !batch->empty()) {
      GW_RETURN_IF_ERROR(Train(*batch));
      GW_RETURN_IF_ERROR(DecideOnEarlyStop());
      continue;
    }
    // What an overlapping step brings comes before a bad batch's error, as it would with no
    // overlap.
    GW_RETURN_IF_ERROR(worker_.EndStep());
    if (worker_.has_ended()) break;
    GW_RETURN_IF_ERROR(batch.status());
    GW_ASSIGN_OR_RETURN(goes_on, worker_.SitOut(wire::ACTIVITY_FINISHED));
  }
  StopLoading();
  // An epoch that has ended with the last step before a pause has not been evaluated.
  return worker_.has_paused() && EvaluationIsDue() ? Evaluate() : absl::OkStatus();
}

BatchLoader::Setup Loop::LoaderSetup() {
  BatchLoader::Setup loading{setup_.executor, setup_.workload.spec, *setup_.workload.data,
                             std::bind_front(&Loop::Choose, this)};
  if (!worker_.lockstep() && !loads_late_)
    loading.read_ahead = std::bind_front(&ParameterStore::ReadRows, &worker_.store());
  return loading;
}

bool Loop::WantsToStop() const {
  const bool signalled = !setup_.request.interruption().ok() && !WantsToLeave();
  return worker_.folder() != nullptr && (signalled || !report_error_.ok());
}

bool Loop::WantsToLeave() const {
  return worker_.roster().trainers_size() > 1 && setup_.request.wants_to_leave();
}

absl::StatusOr<size_t> Loop::Choose(Batches room) {
  GW_ASSIGN_OR_RETURN(const std::optional<Part> part, worker_.NextPart());
  if (!part) return 0;
  const int64_t size = setup_.order.SizeOf(part->step);
  const uint64_t key = RandomAt(~options_.seed, part->index + 1);
  size_t used = 0;
  for (uint32_t slice = part->slices.first; slice < part->slices.end(); ++slice) {
    const BatchPart rows = PartOf(size, slice, worker_.slice_count());
    // The slices with no samples come last. A trainer that has only those still takes part.
    if (rows.size == 0 && used > 0) break;
    Batch& batch = room[used++];
    batch.index = part->index;
    // In a relaxed job each part is a batch of its own.
    batch.step = worker_.lockstep() ? StepInfo{key, rows.first, rows.size, size}
                                    : StepInfo{key, 0, rows.size, rows.size};
    batch.rows.resize(rows.size);
    for (int64_t i = 0; i < rows.size; ++i)
      batch.rows[i] = setup_.order.RowOf(part->step, rows.first + i);
  }
  return used;
}

absl::StatusOr<Batches> Loop::NextBatches() {
  const TimeSplit::Scope scope(setup_.split, TimeSplit::kData, "data", 0);
  return loader_.Next();
}

void Loop::PreloadNextBatch(bool waits) {
  if (!setup_.preloads) return;
  if (waits) {
    const TimeSplit::Scope scope(setup_.split, TimeSplit::kData, "data", 0);
    loader_.Settle();
  }
  if (const Batches next = loader_.Peek(); !next.empty()) setup_.executor.Preload(next[0]);
}

absl::Status Loop::PrefetchNextRows(bool waits) {
  // A relaxed job's loader reads the rows themselves ahead.
  if (options_.table_dir.empty() || !worker_.lockstep() || has_prefetched_rows_)
    return absl::OkStatus();
  if (waits) {
    const TimeSplit::Scope scope(setup_.split, TimeSplit::kData, "data", 0);
    loader_.Settle();
  }
  const Batches next = loader_.Peek();
  has_prefetched_rows_ = !next.empty();
  if (next.empty()) return absl::OkStatus();
  std::vector<IdSet> united(next.size() > 1 ? next[0].tables.size() : 0);
  std::vector<uint32_t> positions;
  std::vector<RowQuery> queries;
  for (uint32_t table = 0; table < next[0].tables.size(); ++table) {
    queries.push_back({table, next[0].tables[table].distinct.ids()});
    if (united.empty()) continue;
    for (const Batch& batch : next) {
      positions.resize(batch.tables[table].distinct.ids().size());
      united[table].Add(batch.tables[table].distinct.ids(), positions.data());
    }
    united[table].SortByBucket();
    queries.back().ids = united[table].ids();
  }
  return worker_.store().PrefetchRows(queries);
}

absl::Status Loop::Train(Batches batches) {
  const Part part = worker_.PartAt(batches[0].index);
  step_ = part.step;
  statistics_slice_ = worker_.merges_gradients() ? 0 : part.slices.first;
  GW_ASSIGN_OR_RETURN(const bool begun, worker_.BeginStep(part));
  if (!begun) return absl::OkStatus();
  if (!loads_late_) loader_.Prefetch();
  has_prefetched_rows_ = false;
  sums_.Begin(worker_.SharesOf(part), batches.size());
  GW_RETURN_IF_ERROR(sums_.ReadRows(batches, setup_.executor.read_rows()));
  std::vector<double> losses;
  for (size_t i = 0; i < batches.size(); ++i) {
    const absl::StatusOr<double> loss_sum = Forward(batches[i]);
    // If the pass has overlapped the step before, that step ends here.
    GW_RETURN_IF_ERROR(worker_.EndStep());
    // An error counts even if the job stops now, since others may be waiting in this pass's
    // collectives.
    GW_RETURN_IF_ERROR(loss_sum.status());
    if (worker_.has_ended()) return absl::OkStatus();
    losses.push_back(*loss_sum);
    GW_RETURN_IF_ERROR(PrefetchNextRows(false));
    const TimeSplit::Scope scope(setup_.split, TimeSplit::kCompute, "backward", step_);
    if (i + 1 == batches.size()) {
      GW_RETURN_IF_ERROR(Commit(batches, losses));
      PreloadNextBatch(false);
    }
    GW_RETURN_IF_ERROR(Backward(i, part.slices.first + i));
  }
  if (loads_late_) loader_.Prefetch();
  // A relaxed job's loader may be waiting for the pservers.
  PreloadNextBatch(worker_.lockstep());
  GW_RETURN_IF_ERROR(PrefetchNextRows(true));
  if (MayOverlap()) {
    awaited_blocks_.assign(worker_.plan().trainer().tensors_size(), 0);
    for (const v1::Block& block : worker_.plan().trainer().blocks())
      ++awaited_blocks_[block.tensor()];
    return absl::OkStatus();
  }
  GW_RETURN_IF_ERROR(worker_.EndStep());
  if (worker_.has_ended() || !EvaluationIsDue()) return absl::OkStatus();
  GW_RETURN_IF_ERROR(Evaluate());
  if (worker_.lockstep()) {
    clock_ = MonotonicSeconds();
    return absl::OkStatus();
  }
  // The other trainers have changed the weights during the evaluation, so they are fetched again.
  loader_.ForgetRows();
  return worker_.Refresh(0);
}

// Every trainer decides alike, since a forward pass may have collectives. Rows are read between two
// steps, a replica may still need the statistics that the pass overwrites, and an epoch's end may
// bring an evaluation.
bool Loop::MayOverlap() const {
  return worker_.merges_gradients() && !cluster_.endpoints.empty() &&
         setup_.workload.program.tables().empty() && options_.replicas.value_or(1) == 1 &&
         step_ % setup_.order.steps_per_epoch() != 0;
}

absl::Status Loop::AwaitParameter(int parameter) {
  if (!worker_.step_is_open() || awaited_blocks_[parameter] == 0) return absl::OkStatus();
  bool open = true;
  for (const TimeSplit::Scope scope(setup_.split, TimeSplit::kCommunication, "communication",
                                    step_ - 1);
       open && awaited_blocks_[parameter] > 0;) {
    GW_ASSIGN_OR_RETURN(open, worker_.store().AwaitBlocks([this](const v1::Block& block) {
      --awaited_blocks_[block.tensor()];
      Land(block);
    }));
  }
  return open ? absl::OkStatus() : worker_.EndStep();
}

bool Loop::Contributes(int parameter, uint32_t slice) const {
  return setup_.executor.Contributes(parameter) &&
         (slice == statistics_slice_ ||
          setup_.workload.program.parameters(parameter).role() != v1::Parameter::STATISTIC);
}

absl::StatusOr<double> Loop::Forward(const Batch& batch) {
  const TimeSplit::Scope scope(setup_.split, TimeSplit::kCompute, "forward", step_);
  Executor::BeforeUse before_use;
  if (worker_.step_is_open()) before_use = std::bind_front(&Loop::AwaitParameter, this);
  GW_ASSIGN_OR_RETURN(const Executor::Result result,
                      setup_.executor.Forward(batch, Executor::kTrain, before_use));
  if (std::isfinite(result.loss_sum)) return result.loss_sum;
  return Invalid("the loss is NaN or infinite at step ", step_, "; check the data, or lower --lr");
}

// The loss is divided by the samples of the whole batch, or in a relaxed job of the part. So the
// gradients need only be added, except in mode geo, where a part of the batch is an update.
float Loop::WeightOf(uint64_t samples) const {
  if (worker_.merges_gradients() || !worker_.lockstep()) return 1;
  return samples == 0 ? 0 : static_cast<double>(setup_.order.SizeOf(step_)) / samples;
}

absl::Status Loop::Commit(Batches batches, absl::Span<const double> losses) {
  const v1::Program& program = setup_.workload.program;
  std::vector<wire::Commit> commits(sums_.shares().size());
  for (size_t i = 0; i < batches.size(); ++i) {
    wire::Commit& commit = commits[sums_.ShareOf(i)];
    commit.set_samples(commit.samples() + batches[i].step.rows);
  }
  for (uint32_t share = 0; share < commits.size(); ++share) {
    wire::Commit& commit = commits[share];
    commit.set_weight(WeightOf(commit.samples()));
    commit.set_loss_sum(sums_.LossOf(share, losses));
    *commit.mutable_hyperparameters() = setup_.recipe.HyperparametersAt(step_);
    for (int i = 0; i < program.parameters_size(); ++i) {
      if (!sums_.HasBatch(share) || !Contributes(i, sums_.shares()[share].first))
        commit.add_absent(i);
    }
    commit.set_rows(!program.tables().empty() && sums_.HasBatch(share));
  }
  return worker_.CommitShares(std::move(commits));
}

absl::Status Loop::Backward(size_t batch, uint32_t slice) {
  Executor& executor = setup_.executor;
  const uint32_t share = sums_.ShareOf(batch);
  absl::Status added;
  GW_RETURN_IF_ERROR(executor.Backward([&](int tensor, const float* values, size_t ready) {
    if (!Contributes(tensor, slice)) return;
    if (sums_.NeedsNoSum(batch)) return worker_.Push(tensor, values, ready, share);
    if (ready < executor.parameter(tensor).size()) return;
    const absl::StatusOr<const float*> sum = sums_.Add(batch, tensor, {values, ready});
    added.Update(sum.status());
    if (sum.ok() && (sums_.EndsShare(batch) || !Contributes(tensor, slice + 1)))
      worker_.Push(tensor, *sum, ready, share);
  }));
  GW_RETURN_IF_ERROR(added);
  if (setup_.workload.program.tables().empty()) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const std::vector<Rows> gradients, executor.RowGradients());
  std::vector<Rows> sums = sums_.AddRows(batch, gradients);
  if (sums_.EndsShare(batch)) worker_.PushRows(std::move(sums), share);
  return absl::OkStatus();
}

void Loop::Land(const v1::Block& block) {
  if (setup_.uploads)
    setup_.executor.ParameterChanged(block.tensor(), block.offset(), block.size());
}

absl::Status Loop::Report(const wire::StepTotals& totals) {
  std::vector<StepRecord> records;
  const auto add = [&](uint64_t number, double loss_sum, uint64_t samples) -> StepRecord& {
    const int64_t step = std::clamp<uint64_t>(number, 1, std::max<int64_t>(1, setup_.total_steps));
    return records.emplace_back(StepRecord{.step = step,
                                           .epoch = setup_.order.EpochOf(step) + 1,
                                           .loss = static_cast<float>(loss_sum / samples),
                                           .lr = setup_.recipe.RateAt(step),
                                           .samples = static_cast<int64_t>(samples)});
  };
  if (worker_.merges_gradients() && totals.activity() == wire::ACTIVITY_WORKING)
    add(totals.complete_steps(), totals.loss_sum(), totals.samples());
  for (const wire::StepReport& report : totals.reports()) {
    StepRecord& record = add(report.step(), report.loss_sum(), report.samples());
    if (worker_.lockstep()) continue;
    record.staleness = {int64_t(report.staleness()), int64_t(report.updates()),
                        int64_t(report.missed_updates())};
  }
  if (records.empty()) return absl::OkStatus();
  const double start = std::exchange(clock_, MonotonicSeconds());
  for (StepRecord& record : records) {
    record.seconds = (clock_ - start) / records.size();
    reported_ = record.step;
    GW_RETURN_IF_ERROR(DeferError(setup_.reporter.Step(record)));
  }
  return ReportHashes();
}

absl::Status Loop::ReportHashes() {
  for (const auto [steps, hash] : worker_.checkpointer().TakeHashes())
    GW_RETURN_IF_ERROR(DeferError(setup_.reporter.State(steps, hash, options_.slices)));
  return absl::OkStatus();
}

absl::Status Loop::DeferError(const absl::Status& report) {
  if (report.ok() || worker_.folder() == nullptr) return report;
  if (report_error_.ok()) Log(absl::StrCat(report.message(), "; stopping after a checkpoint"));
  report_error_.Update(report);
  return absl::OkStatus();
}

bool Loop::EvaluationIsDue() const {
  const int64_t epoch = setup_.order.steps_per_epoch();
  const bool takes_part =
      setup_.workload.eval_data && (worker_.leads() || worker_.merges_gradients());
  return takes_part && reported_ < setup_.total_steps && reported_ / epoch > evaluated_ / epoch;
}

absl::Status Loop::DecideOnEarlyStop() {
  if (!options_.early_stop || step_ == 0 || step_ % setup_.order.steps_per_epoch() != 0 ||
      worker_.has_ended()) {
    return absl::OkStatus();
  }
  const std::optional<EarlyStop>& record = setup_.early_stop;
  // The lead before may have died between the epoch's last step and its evaluation.
  if (record && !record->Has(step_)) GW_RETURN_IF_ERROR(Evaluate());
  return worker_.AgreeOnEnd(record && record->HasRunOutOfPatience());
}

absl::Status Loop::Evaluate() {
  const Workload& workload = setup_.workload;
  if (!workload.eval_data) return absl::OkStatus();
  evaluated_ = reported_;
  const TimeSplit::Scope scope(setup_.split, TimeSplit::kOutside, "evaluation", reported_);
  if (!eval_fingerprint_ && worker_.roster().trainers_size() > 1)
    eval_fingerprint_ = FingerprintOf(*workload.eval_data, workload.spec);
  Inference::Setup inference{setup_.executor, workload.spec, *workload.eval_data, setup_.max_rows};
  // --early_stop needs every evaluation, and one that a signal cuts short is never made again.
  if (!setup_.early_stop) inference.interruption = setup_.request.interruption;
  Evaluation evaluation(inference, worker_, eval_fingerprint_.value_or(0));
  if (!worker_.leads()) {
    // The lead meets any fault of the data itself, and this trainer's next call any other.
    evaluation.Help().IgnoreError();
    return absl::OkStatus();
  }
  const absl::StatusOr<Scores> scores = evaluation.Lead();
  if (absl::IsCancelled(scores.status()) && (WantsToStop() || WantsToLeave()) &&
      reported_ < setup_.total_steps)
    return absl::OkStatus();
  if (absl::IsCancelled(scores.status()) || OutcomeOf(scores.status()) != Outcome::kNone)
    return scores.status();
  if (!scores.ok()) return Annotate(scores.status(), "evaluation data");
  GW_RETURN_IF_ERROR(CheckMappedFiles());
  const int64_t epoch = setup_.order.steps_per_epoch();
  const int64_t epochs =
      reported_ < setup_.total_steps ? reported_ / epoch : (reported_ + epoch - 1) / epoch;
  GW_RETURN_IF_ERROR(DeferError(setup_.reporter.Eval({reported_, epochs, *scores})));
  std::optional<EarlyStop>& early_stop = setup_.early_stop;
  return early_stop ? early_stop->Add(reported_, scores->loss) : absl::OkStatus();
}

}  // namespace gradwire
