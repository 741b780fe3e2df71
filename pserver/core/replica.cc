#include "pserver/core/replica.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/invariant.h"
#include "common/plan/codec.h"

namespace gradwire::pserver {

Replica::Replica(std::shared_ptr<Partition> partition, const wire::ClusterView& view,
                 bool hands_out_parts, Outbox& outbox)
    : shared_partition_(std::move(partition)),
      outbox_(outbox),
      all_blocks_(partition_.block_count()),
      update_queues_(all_blocks_.size()),
      work_queue_(view.trainers_size(), SliceCount(view), view.steps()),
      hands_out_parts_(hands_out_parts && relaxed()),
      sync_steps_(view.steps()),
      oldest_(view.version()),
      touched_(oldest_),
      history_(all_blocks_.size()) {
  std::iota(all_blocks_.begin(), all_blocks_.end(), 0);
  BeginView(view);
}

Replica::Cohort Replica::NewCohort(const wire::ClusterView& view, uint32_t first_trainer) const {
  const uint64_t version = view.version();
  const Share alone{first_trainer, view.trainers(first_trainer)};
  Cohort cohort{StepAggregator(partition_, first_trainer,
                               relaxed() ? std::vector{alone} : SharesOf(view), {0, view.slices()},
                               version + 1)};
  // A block that is a step ahead of the view must be sent when that step is done again.
  for (const size_t i : all_blocks_)
    cohort.blocks.push_back({version, partition_.changes(i) - (history_[i].step > version)});
  return cohort;
}

void Replica::BeginView(const wire::ClusterView& view) {
  posts_ = {};
  const uint32_t trainers = view.trainers_size();
  cohorts_.clear();
  for (uint32_t first = 0; first < (relaxed() ? trainers : 1); ++first)
    cohorts_.push_back(NewCohort(view, first));
  last_writes_.assign(trainers, std::nullopt);
  reading_.assign(trainers, 0);
  row_history_.BeginView();
  work_queue_ = WorkQueue(trainers, SliceCount(view), view.steps());
  sync_steps_ = view.steps();
  stop_requested_ = pause_requested_ = pauses_ = checkpoint_requested_ = false;
  checkpoint_after_ = 0;
  stop_after_.reset();
}

void Replica::Admit(uint32_t trainer, const wire::ClusterView& view) {
  cohorts_[trainer] = NewCohort(view, trainer);
  last_writes_[trainer].reset();
  work_queue_.Return(trainer);
}

std::shared_ptr<Partition> Replica::PartitionAt(uint64_t version) const {
  const bool holds = relaxed()
                         ? steps_done() == version
                         : cohorts_[0].aggregator.step() == version + 1 && touched_ <= version;
  return holds && !IsUpdating() ? shared_partition_ : nullptr;
}

void Replica::Describe(wire::ReplicaReport& report) const {
  report.set_oldest(oldest_);
  report.set_newest(cohorts_[0].aggregator.step() - 1);
  report.set_touched(touched_);
}

absl::StatusOr<bool> Replica::HandleStep(uint32_t trainer, const wire::TrainerMessage& message,
                                         const Payload& payload) {
  Cohort& cohort = CohortOf(trainer);
  StepAggregator& aggregator = cohort.aggregator;
  if (message.step() > aggregator.step())
    return Invalid("it is for step ", message.step(), " while step ", aggregator.step(),
                   " is open");
  if (message.has_pull()) GW_RETURN_IF_ERROR(HandlePull(trainer, message.step(), message.pull()));
  if (message.has_pull() || message.step() < aggregator.step()) return false;
  if (!message.has_global_norm())
    GW_RETURN_IF_ERROR(aggregator.CheckOwner(message.share(), trainer));
  if (message.has_commit()) return HandleCommit(cohort, message.share(), message.commit());

  std::vector<size_t> blocks;
  if (message.has_push()) {
    GW_ASSIGN_OR_RETURN(blocks, aggregator.AddPush(message.share(), message.push(), payload));
  } else if (message.has_push_rows()) {
    GW_RETURN_IF_ERROR(aggregator.AddRows(message.share(), message.push_rows(), payload));
  } else if (const double sum = message.global_norm().sum(); !std::isfinite(sum) || sum < 0) {
    return Invalid("its sum is ", sum);
  } else if (!cohort.open.global_norm) {
    // It may come before this replica's own norms have left, by way of another replica.
    cohort.open.global_norm = sum;
  }
  Advance(cohort, blocks);
  ReleaseRefreshes();
  return false;
}

absl::StatusOr<bool> Replica::HandleCommit(Cohort& cohort, uint32_t share,
                                           const wire::Commit& commit) {
  if (!relaxed() && (commit.has_part() || commit.has_refresh()))
    return Invalid("only a relaxed job has parts and refreshes");
  if (relaxed() && commit.meeting()) return Invalid("only a sync job has meetings");
  if (commit.has_part() && commit.continues()) return Invalid("a part cannot continue a step");
  if (!wire::Activity_IsValid(commit.activity()) ||
      (relaxed() && commit.activity() != wire::ACTIVITY_WORKING)) {
    return Invalid("this job has no activity ", commit.activity());
  }
  if (Works(commit) && commit.has_part()) GW_RETURN_IF_ERROR(work_queue_.CheckPart(commit.part()));
  GW_ASSIGN_OR_RETURN(const bool is_new, cohort.aggregator.AddCommit(share, commit));
  if (!is_new) return false;

  stop_requested_ |= commit.stop_requested();
  pause_requested_ |= commit.pause_requested() || commit.leaving();
  checkpoint_requested_ |= commit.checkpoint_requested();
  if (hands_out_parts_ && !commit.continues()) {
    AgreeOnLastStep(work_queue_.StepsBegun(), true);
    AgreeOnCheckpoint(work_queue_.StepsBegun());
  }
  if (commit.refresh() == kRefreshAtTheEnd) work_queue_.Leave(cohort.first_trainer());
  if (commit.has_refresh()) {
    cohort.open.phase = kHeld;
  } else if (cohort.aggregator.all_committed()) {
    BeginStep(cohort);
  }
  ReleaseRefreshes();
  return true;
}

absl::Status Replica::HandlePull(uint32_t trainer, uint64_t step, const wire::Pull& pull) {
  const Cohort& cohort = CohortOf(trainer);
  GW_ASSIGN_OR_RETURN(const std::vector<size_t> blocks, LocateBlocks(program_, pull.blocks()));
  const bool is_open = step == cohort.aggregator.step();
  if (step + 1 < cohort.aggregator.step()) return absl::OkStatus();
  const StepResult& result = is_open ? cohort.open.result : cohort.previous;
  if (result.norms) SendNorms(trainer, step, *result.norms);
  for (const size_t block : blocks) {
    if (cohort.blocks[block].version == step) SendBlock(trainer, cohort, block);
  }
  if (!is_open) SendTotals(trainer, step, result);
  return absl::OkStatus();
}

void Replica::Leave(uint32_t trainer) {
  work_queue_.Leave(trainer);
  ReleaseRefreshes();
}

void Replica::Lose(uint32_t trainer) {
  work_queue_.Lose(trainer);
  WakeRefreshes();
}

void Replica::ReleaseRefreshes(bool all) {
  const Cohort* waiting = nullptr;
  bool anyone_works = false;
  for (Cohort& cohort : cohorts_) {
    if (cohort.open.phase != kHeld) {
      anyone_works |= !work_queue_.HasLeft(cohort.first_trainer());
    } else if (all || work_queue_.Satisfies(cohort.first_trainer(), cohort.aggregator.lead())) {
      anyone_works = true;
      BeginStep(cohort);
    } else {
      waiting = &cohort;
    }
  }
  if (waiting == nullptr || anyone_works || work_queue_.has_lost()) return;
  outbox_.failure.Update(Refused("trainer ", waiting->aggregator.shares()[0].trainer,
                                 " waits for step ", waiting->aggregator.lead().refresh(),
                                 ", which no trainer is left to complete"));
}

uint64_t Replica::NamedStep(const Cohort& cohort) const {
  return relaxed() ? cohort.aggregator.step() : cohort.open.result.totals.complete_steps();
}

void Replica::AgreeOnLastStep(uint64_t step, bool may_pause) {
  if (stop_after_ || !(stop_requested_ || (pause_requested_ && may_pause))) return;
  stop_after_ = step;
  pauses_ = !stop_requested_;
}

void Replica::AgreeOnCheckpoint(uint64_t step) {
  if (std::exchange(checkpoint_requested_, false)) checkpoint_after_ = step;
}

void Replica::BeginStep(Cohort& cohort) {
  if (!std::exchange(has_begun_a_step_, true)) partition_.tables().DropForeignBuckets();
  absl::StatusOr<wire::StepTotals> totals = cohort.aggregator.Tally(sync_steps_ + 1);
  if (!totals.ok()) return outbox_.failure.Update(totals.status());
  const wire::Commit& lead = cohort.aggregator.lead();
  const bool applies = cohort.aggregator.applies();
  if (applies) partition_.AcceptHyperparameters(lead.hyperparameters());
  if (applies && AddsStep(lead)) kept_gradients_.clear();
  // The count is fixed now, since the first block may leave long before the last.
  if (relaxed()) {
    totals->set_complete_steps(work_queue_.CompleteStepsWith(cohort.first_trainer(), lead));
  } else if (!lead.has_exchange()) {
    totals->set_complete_steps(sync_steps_ + (applies && AddsStep(lead)));
  }
  if (const uint64_t step = cohort.aggregator.step(); !relaxed()) {
    // A gradient that is kept for a script would not outlast a handover.
    if (!totals->postponed() && !lead.continues())
      AgreeOnLastStep(totals->complete_steps(), applies && !cohort.aggregator.keeps_gradient());
    if (applies && AddsStep(lead)) AgreeOnCheckpoint(totals->complete_steps());
    // Each trainer has seen the step before end on every pserver, so nobody will ask for less.
    oldest_ = step - 1;
    touched_ = std::max(touched_, step);
    for (BlockHistory& block : history_) {
      if (block.step < step) block.weights_before = nullptr;
    }
  }
  cohort.open.result.totals = *std::move(totals);
  cohort.open.phase = cohort.aggregator.measures() && units() > 0 ? kMeasuring : kUpdating;
  if (cohort.open.phase == kMeasuring)
    cohort.open.norms.mutable_sums()->Resize(all_blocks_.size(), 0);
  Advance(cohort, all_blocks_);
}

void Replica::Advance(Cohort& cohort, const std::vector<size_t>& blocks) {
  Cohort::Progress& open = cohort.open;
  if (open.phase < kMeasuring) return;
  const std::vector<size_t> sealed = cohort.aggregator.SealReady(blocks);
  if (open.phase == kMeasuring) {
    cohort.busy += sealed.size();
    Schedule(cohort, sealed);
  } else {
    QueueUpdates(cohort, sealed);
  }

  const bool awaits_rows = !program_.tables().empty() && !open.merged_rows;
  if (const auto rows = awaits_rows ? cohort.aggregator.RowContributions() : std::nullopt) {
    TableSet& tables = partition_.tables();
    open.merged_rows = tables.Merge(*rows, cohort.aggregator.root());
    if (open.phase == kUpdating) {
      UpdateRows(cohort);
    } else if (const auto sums = tables.SumsOfSquares(*open.merged_rows, NamedStep(cohort));
               sums.ok()) {
      open.norms.mutable_sums()->Add(sums->begin(), sums->end());
      ++open.measured;
    } else {
      outbox_.failure.Update(sums.status());
    }
  }
  Conclude(cohort);
}

void Replica::Conclude(Cohort& cohort) {
  Cohort::Progress& open = cohort.open;
  const uint64_t step = cohort.aggregator.step();
  if (open.phase == kMeasuring && open.measured == units()) {
    open.phase = kAwaitingNorm;
    SendNorms(AudienceOf(cohort), step, open.result.norms.emplace(std::move(open.norms)));
  }
  if (open.phase == kAwaitingNorm && open.global_norm) {
    open.phase = kUpdating;
    open.result.totals.set_gradient_norm(std::sqrt(*open.global_norm));
    QueueUpdates(cohort, all_blocks_);
    UpdateRows(cohort);
  }
  if (open.phase != kUpdating || open.updated < units()) return;

  wire::StepTotals& totals = open.result.totals;
  if (relaxed()) work_queue_.Record(cohort.first_trainer(), cohort.aggregator.lead());
  if (hands_out_parts_ && cohort.first_trainer() == 0) work_queue_.MoveReportsTo(totals);
  sync_steps_ = totals.complete_steps();
  SendTotals(AudienceOf(cohort), step, open.result);
  cohort.previous = std::exchange(open, {}).result;
  cohort.aggregator.OpenNextStep();
  for (Cohort::Block& block : cohort.blocks) block.writer = UINT32_MAX;
}

bool Replica::IsDue(const Cohort& cohort, size_t unit) {
  if (const wire::Commit& commit = cohort.aggregator.lead(); relaxed())
    return !commit.has_part() || work_queue_.FirstApplication(commit.part(), unit);
  const uint64_t step = cohort.aggregator.step();
  return (unit < history_.size() ? history_[unit].step : std::exchange(rows_step_, step)) < step;
}

void Replica::QueueUpdates(Cohort& cohort, std::vector<size_t> blocks) {
  cohort.busy += blocks.size();
  for (const size_t block : blocks) update_queues_[block].push_back(&cohort);
  std::erase_if(blocks, [this](size_t block) { return update_queues_[block].size() > 1; });
  Schedule(cohort, blocks);
}

void Replica::Schedule(Cohort& cohort, const std::vector<size_t>& blocks) {
  const bool applies = cohort.open.phase == kUpdating;
  const v1::Hyperparameters& hyperparameters = cohort.aggregator.lead().hyperparameters();
  for (auto next = blocks.begin(); next != blocks.end();) {
    const auto updates = std::make_shared<std::vector<BlockUpdate>>();
    for (size_t bytes = 0; next != blocks.end() && bytes < kMessageTargetBytes; ++next) {
      BlockUpdate& update = updates->emplace_back(partition_.NewUpdate(
          *next, hyperparameters, cohort.aggregator.GradientsOf(*next, applies)));
      bytes += update.block.size() * sizeof(float);
      if (!applies) continue;
      if (!IsDue(cohort, *next)) update.gradients.clear();
      update.keeps_gradient = cohort.aggregator.keeps_gradient();
      partition_.BeginUpdate(update, hyperparameters, cohort.open.global_norm.value_or(0));
    }
    const auto run = [applies, updates, memory = partition_.memory()] {
      return applies ? memory->Apply(absl::MakeSpan(*updates))
                     : memory->Measure(absl::MakeSpan(*updates));
    };
    const auto done = [this, &cohort, updates](const absl::Status& result) {
      result.ok() ? TaskDone(cohort, *updates) : outbox_.failure.Update(result);
    };
    outbox_.tasks.push_back({applies ? "update" : "norm", Task::kArithmetic, run, done});
  }
}

void Replica::TaskDone(Cohort& cohort, std::vector<BlockUpdate>& updates) {
  // By first trainer: the cohorts whose turn at these blocks has come.
  std::map<uint32_t, std::vector<size_t>> next_in_line;
  cohort.busy -= updates.size();
  for (BlockUpdate& update : updates) {
    outbox_.failure.Update(partition_.CheckFinite(update, NamedStep(cohort)));
    if (!outbox_.failure.ok()) return;
    if (cohort.open.phase == kMeasuring) {
      cohort.open.norms.set_sums(update.index, update.sum_of_squares);
      ++cohort.open.measured;
      continue;
    }
    EndUpdate(cohort, update);
    std::vector<Cohort*>& queue = update_queues_[update.index];
    queue.erase(queue.begin());
    if (!queue.empty()) next_in_line[queue.front()->first_trainer()].push_back(update.index);
  }
  updates.clear();
  for (const auto& [trainer, blocks] : next_in_line) Schedule(CohortOf(trainer), blocks);
  Conclude(cohort);
  ReleaseRefreshes();
}

void Replica::EndUpdate(Cohort& cohort, BlockUpdate& update) {
  const uint64_t step = cohort.aggregator.step();
  if (!relaxed() && update.new_weights)
    history_[update.index] = {step, partition_.weights(update.index)};
  partition_.EndUpdate(update);
  if (update.kept_gradient) kept_gradients_[update.index] = std::move(update.kept_gradient);
  ++cohort.open.updated;
  Cohort::Block& block = cohort.blocks[update.index];
  block.version = step;
  const uint64_t changes = partition_.changes(update.index);
  const uint64_t unsent = changes - std::exchange(block.changes_sent, changes);
  block.unchanged = unsent == 0;
  // After a write, the trainers lack the version to which the update's change applies.
  SendBlock(AudienceOf(cohort), cohort, update.index,
            unsent == 1 ? std::move(update.change) : std::nullopt);
}

void Replica::UpdateRows(Cohort& cohort) {
  if (!cohort.open.merged_rows) return;
  DiskReads reads;
  partition_.tables().PrepareUpdate(*cohort.open.merged_rows, reads);
  if (reads.empty()) return ApplyRows(cohort);
  ++cohort.busy;
  const auto pending = std::make_shared<DiskReads>(std::move(reads));
  const auto done = [this, &cohort, pending](const absl::Status& result) {
    --cohort.busy;
    if (!result.ok()) return outbox_.failure.Update(result);
    pending->Deliver();
    ApplyRows(cohort);
    Conclude(cohort);
    ReleaseRefreshes();
  };
  outbox_.tasks.push_back(
      {"rows", Task::kRowFile, std::bind_front(&DiskReads::Read, pending), done});
}

void Replica::ApplyRows(Cohort& cohort) {
  const wire::Commit& lead = cohort.aggregator.lead();
  ++cohort.open.updated;
  if (!cohort.aggregator.applies() || lead.skips_tables()) return;
  TableSet& tables = partition_.tables();
  const std::vector<MergedRows>& merged = cohort.open.merged_rows.value();
  if (IsDue(cohort, history_.size())) {
    outbox_.failure.Update(
        tables.Apply(merged, {lead.hyperparameters(), cohort.open.global_norm.value_or(0),
                              NamedStep(cohort), relaxed() ? work_queue_.parts_per_step() : 1}));
  }
  if (StepResult& result = cohort.open.result; program_.geo())
    outbox_.failure.Update(tables.AppendUpdated(merged, result.rows, result.row_values));
}

std::optional<uint32_t> Replica::AudienceOf(const Cohort& cohort) const {
  return relaxed() ? std::optional(cohort.first_trainer()) : std::nullopt;
}

Outbox::Message& Replica::OpenValues(std::optional<uint32_t> to, uint64_t step, size_t full,
                                     std::optional<bool> changes) {
  const auto takes_more = [&](const Outbox::Message& last) {
    const wire::Values& values = last.header.values();
    return last.header.has_values() && last.to == to && last.header.step() == step &&
           last.payload.size() < full && values.rows().empty() &&
           changes.value_or(values.changes()) == values.changes();
  };
  std::vector<Outbox::Message>& messages = outbox_.messages;
  if (messages.empty() || !takes_more(messages.back())) {
    messages.push_back({to});
    messages.back().header.set_step(step);
    messages.back().header.mutable_values()->set_changes(changes.value_or(false));
  }
  return messages.back();
}

void Replica::SendBlock(std::optional<uint32_t> to, const Cohort& cohort, size_t index,
                        std::optional<Payload::Chunk> change) {
  const v1::Block& block = program_.blocks(index);
  const uint64_t step = cohort.blocks[index].version;
  if (cohort.blocks[index].unchanged)
    return OpenValues(to, step).header.mutable_values()->add_unchanged(block.id());
  const BlockHistory& history = history_[index];
  const Floats& weights = history.step > step && history.weights_before ? history.weights_before
                                                                        : partition_.weights(index);
  Outbox::Message& message = OpenValues(to, step, kMessageTargetBytes, change.has_value());
  message.header.mutable_values()->add_blocks(block.id());
  message.payload.Append(
      change ? *std::move(change)
             : BlockCodec::ForWeights(program_, block).Encode(weights.get(), weights));
  message.turn = TurnWith(message.turn, program_, block);
}

void Replica::SendTotals(std::optional<uint32_t> to, uint64_t step, const StepResult& result) {
  // Rows share their message with no block.
  Outbox::Message& message = OpenValues(to, step, result.rows.empty() ? SIZE_MAX : 1);
  *message.header.mutable_values()->mutable_totals() = result.totals;
  if (result.rows.empty()) return;
  *message.header.mutable_values()->mutable_rows() = result.rows;
  message.payload = result.row_values;
}

void Replica::SendNorms(std::optional<uint32_t> to, uint64_t step, const wire::BlockNorms& norms) {
  wire::PserverMessage& header = outbox_.messages.emplace_back(Outbox::Message{to}).header;
  header.set_step(step);
  *header.mutable_block_norms() = norms;
}

std::vector<bool> Replica::Awaited() const {
  std::vector<bool> working(last_writes_.size());
  bool anyone_waits = false;
  for (uint32_t trainer = 0; trainer < working.size(); ++trainer) {
    const Cohort& cohort = CohortOf(trainer);
    const bool waits = relaxed() ? cohort.open.phase == kHeld : cohort.aggregator.HasAllOf(trainer);
    working[trainer] = !waits && !work_queue_.HasLeft(trainer);
    anyone_waits |= waits;
  }
  return anyone_waits ? working : std::vector<bool>(working.size());
}

absl::Status Replica::CheckInvariants() const {
  for (const Cohort& cohort : cohorts_) {
    GW_RETURN_IF_ERROR(cohort.aggregator.CheckInvariants());
    const Cohort::Progress& open = cohort.open;
    GW_INVARIANT(cohort.aggregator.all_committed() == (open.phase != kCollecting));
    GW_INVARIANT(open.phase == kMeasuring || open.phase == kUpdating || cohort.busy == 0);
    GW_INVARIANT(open.phase == kUpdating || open.updated == 0);
    GW_INVARIANT(cohort.busy + (open.phase == kUpdating ? open.updated : open.measured) <= units());
  }
  if (relaxed()) return absl::OkStatus();
  // A sync step is done again and never undone, so nothing may be more than one step ahead.
  const uint64_t step = cohorts_[0].aggregator.step();
  GW_INVARIANT(oldest_ < step && touched_ <= step && rows_step_ <= touched_);
  for (const BlockHistory& block : history_)
    GW_INVARIANT(block.step <= touched_ && (block.step <= oldest_ || block.weights_before));
  return absl::OkStatus();
}

}  // namespace gradwire::pserver
