#include "pserver/core/shard.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "common/base/report.h"
#include "common/optimizer/hyperparameters.h"
#include "common/plan/codec.h"
#include "common/plan/limits.h"
#include "common/plan/page.h"

namespace gradwire::pserver {

Shard::Shard(const v1::Join& job, const ServerOptions& options, const v1::Started& start)
    : program_(job.program()),
      trainers_(options.trainers),
      blocks_(program_),
      queues_(blocks_.size()),
      askers_(trainers_),
      rows_(program_.tables(), options.place(), TableMemory(job, options)),
      progress_(trainers_, start.steps()),
      sync_steps_(start.steps()),
      oldest_(start.version()),
      touched_(oldest_) {
  const uint32_t size = program_.relaxed() ? 1 : trainers_;
  for (uint32_t first = 0; first < trainers_; first += size) {
    lanes_.emplace_back(first, size, blocks_.size()).Rewind(start.version());
  }
}

bool Shard::HasCommitted(uint32_t trainer) const {
  const Lane& lane = LaneOf(trainer);
  return lane.open.commits[trainer - lane.first].has_value();
}

uint64_t Shard::steps_done() const {
  return program_.relaxed() ? progress_.updates() / trainers_ : sync_steps_;
}

const v1::TensorSpec& Shard::TensorOf(size_t index) const {
  return program_.tensors(program_.blocks(index).tensor());
}

std::vector<size_t> Shard::AllIndices() const {
  std::vector<size_t> indices(blocks_.size());
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

absl::Status Shard::Push(uint32_t trainer, uint64_t step, const v1::Push& push,
                         const Payload& payload) {
  Lane& lane = LaneOf(trainer);
  GW_RETURN_IF_ERROR(lane.CheckNotAhead(step));
  GW_ASSIGN_OR_RETURN(const auto indices, blocks_.Locate(push.blocks(), &payload));
  if (push.revisions_size() != push.blocks_size()) {
    return Invalid("it needs one revision for each block");
  }
  if (step < lane.open.step) return absl::OkStatus();
  const std::optional<v1::Commit>& commit = lane.open.commits[trainer - lane.first];
  for (size_t i = 0; commit && i < indices.size(); ++i) {
    const uint32_t tensor = program_.blocks(indices[i]).tensor();
    if (!IsAbsent(*commit, tensor) && push.revisions(i) > RevisionOf(*commit, tensor)) {
      return Invalid("block ", push.blocks(i), " has a later revision than its commit");
    }
  }

  PayloadReader reader(payload);
  for (size_t i = 0; i < indices.size(); ++i) {
    Lane::Block& block = lane.blocks[indices[i]];
    Lane::Contribution& contribution = block.contributions[trainer - lane.first];
    if (block.sealed || (contribution.values && contribution.revision >= push.revisions(i))) {
      reader.Skip(BlockCodec(program_, program_.blocks(indices[i])).bytes());
      continue;
    }
    GW_ASSIGN_OR_RETURN(contribution.values, blocks_.Receive(indices[i], reader));
    contribution.revision = push.revisions(i);
  }
  Advance(lane, indices);
  return absl::OkStatus();
}

absl::Status Shard::PushRows(uint32_t trainer, uint64_t step, const v1::PushRows& push,
                             const Payload& payload) {
  Lane& lane = LaneOf(trainer);
  GW_RETURN_IF_ERROR(lane.CheckNotAhead(step));
  std::optional<std::vector<OwnedRows>>& rows = lane.open.rows[trainer - lane.first];
  if (step < lane.open.step || rows) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(rows, rows_.Parse(push.rows(), payload, RowContents::kGradients));
  AdvanceRows(lane);
  Conclude(lane);
  ReleaseRefreshes();
  return absl::OkStatus();
}

absl::Status Shard::CheckCommit(uint32_t trainer, const v1::Commit& commit) const {
  if (!program_.relaxed() && (commit.has_part() || commit.has_refresh())) {
    return Invalid("only a relaxed job has parts and refreshes");
  }
  if (!v1::Activity_IsValid(commit.activity()) ||
      (program_.relaxed() && commit.activity() != v1::ACTIVITY_WORKING)) {
    return Invalid("this job has no activity ", commit.activity());
  }
  if (!Works(commit)) return absl::OkStatus();
  if (commit.has_part()) GW_RETURN_IF_ERROR(progress_.CheckPart(commit.part()));
  GW_RETURN_IF_ERROR(ValidateHyperparameters(commit.hyperparameters()));
  GW_RETURN_IF_ERROR(CheckSameKinds(hyperparameters_, commit.hyperparameters()));
  GW_RETURN_IF_ERROR(CheckTableOptimizers(program_.tables(), commit.hyperparameters()));
  if (!std::isfinite(commit.weight()) || commit.weight() < 0) {
    return Invalid("its weight is ", commit.weight());
  }
  if (!commit.absent().empty() &&
      *commit.absent().rbegin() >= static_cast<size_t>(program_.tensors_size())) {
    return Invalid("there is no tensor ", *commit.absent().rbegin());
  }
  const Lane& lane = LaneOf(trainer);
  for (size_t i = 0; i < blocks_.size(); ++i) {
    const v1::TensorSpec& spec = TensorOf(i);
    if (spec.rule() == v1::TensorSpec::RULE_OPTIMIZE &&
        spec.group() >= static_cast<size_t>(commit.hyperparameters().groups_size())) {
      return Invalid("it has no optimizer for tensor ", Printable(spec.name()));
    }
    const uint32_t tensor = program_.blocks(i).tensor();
    if (!IsAbsent(commit, tensor) &&
        lane.blocks[i].contributions[trainer - lane.first].revision > RevisionOf(commit, tensor)) {
      return Invalid("it names a revision of ", Printable(spec.name()), " that has been replaced");
    }
  }
  return absl::OkStatus();
}

absl::Status Shard::Commit(uint32_t trainer, uint64_t step, const v1::Commit& commit) {
  Lane& lane = LaneOf(trainer);
  GW_RETURN_IF_ERROR(lane.CheckNotAhead(step));
  if (step < lane.open.step || HasCommitted(trainer)) return absl::OkStatus();
  v1::Commit kept;
  if (commit.has_refresh()) {
    kept.set_refresh(commit.refresh());
  } else if (!Works(commit)) {
    kept.set_activity(commit.activity());
    kept.set_stop(commit.stop());
    *kept.mutable_revivals() = commit.revivals();
  } else {
    kept = commit;
    std::sort(kept.mutable_absent()->begin(), kept.mutable_absent()->end());
  }
  GW_RETURN_IF_ERROR(CheckCommit(trainer, kept));
  std::vector<std::optional<v1::Commit>>& commits = lane.open.commits;
  commits[trainer - lane.first] = std::move(kept);
  if (commit.refresh() == UINT64_MAX) progress_.Leave(trainer);
  lane.open.held = commit.has_refresh();
  const auto present = [](const auto& entry) { return entry.has_value(); };
  if (!lane.open.held && std::all_of(commits.begin(), commits.end(), present)) OnAllCommitted(lane);
  ReleaseRefreshes();
  return absl::OkStatus();
}

void Shard::OnAllCommitted(Lane& lane) {
  if (const absl::Status status = lane.Tally(); !status.ok()) return output_.failure.Update(status);
  const v1::Commit& commit = *lane.open.commits[0];
  if (lane.open.works) hyperparameters_ = *lane.open.hyperparameters;
  // Now, since the first block may leave long before the last.
  lane.open.totals.set_complete_steps(program_.relaxed()
                                          ? progress_.CompleteStepsWith(lane.first, commit)
                                          : sync_steps_ + lane.open.works);
  if (!program_.relaxed()) {
    // Each trainer has seen the step before end on every pserver.
    oldest_ = lane.previous.step;
    touched_ = std::max(touched_, lane.open.step);
    blocks_.ForgetBefore(lane.open.step);
  }
  if (lane.clips()) lane.open.norms.mutable_sums()->Resize(blocks_.size(), 0);
  Advance(lane, AllIndices());
  AdvanceRows(lane);
  Conclude(lane);
}

void Shard::ReleaseRefreshes(bool all) {
  const Lane* waiting = nullptr;
  bool anyone_works = false;
  for (Lane& lane : lanes_) {
    if (!lane.open.held) {
      anyone_works |= !progress_.HasLeft(lane.first);
    } else if (!all && !progress_.Satisfies(lane.first, *lane.open.commits[0])) {
      waiting = &lane;
    } else {
      anyone_works = true;
      lane.open.held = false;
      OnAllCommitted(lane);
    }
  }
  if (waiting == nullptr || anyone_works || progress_.has_lost()) return;
  output_.failure.Update(Refused("trainer ", waiting->first, " waits for step ",
                                 waiting->open.commits[0]->refresh(),
                                 ", which no trainer is left to complete"));
}

void Shard::Leave(uint32_t trainer) {
  progress_.Leave(trainer);
  ReleaseRefreshes();
}

void Shard::Advance(Lane& lane, const std::vector<size_t>& indices) {
  if (lane.open.hyperparameters == nullptr) return;
  std::vector<size_t> sealed;
  for (const size_t index : indices) {
    Lane::Block& block = lane.blocks[index];
    if (block.sealed || !lane.IsComplete(index, program_.blocks(index).tensor())) continue;
    block.sealed = true;
    sealed.push_back(index);
  }
  if (!lane.clips()) return QueueUpdates(lane, std::move(sealed));
  lane.busy += sealed.size();
  Schedule(lane, Task::kSumSquares, sealed);
}

void Shard::QueueUpdates(Lane& lane, std::vector<size_t> indices) {
  lane.busy += indices.size();
  for (const size_t index : indices) queues_[index].push_back(lane.first);
  std::erase_if(indices, [this](size_t index) { return queues_[index].size() > 1; });
  Schedule(lane, Task::kUpdate, indices);
}

void Shard::Schedule(Lane& lane, Task::Kind kind, const std::vector<size_t>& indices) {
  size_t bytes = kMessageTargetBytes;
  for (const size_t index : indices) {
    if (bytes >= kMessageTargetBytes) {
      output_.tasks.push_back({kind, lane.first, blocks_.pool()});
      bytes = 0;
    }
    output_.tasks.back().items.push_back(MakeItem(lane, kind, index));
    bytes += program_.blocks(index).size() * sizeof(float);
  }
}

bool Shard::IsDue(const Lane& lane, size_t unit) {
  if (const v1::Commit& commit = *lane.open.commits[0]; program_.relaxed()) {
    return !commit.has_part() || progress_.FirstApplication(commit.part(), unit);
  }
  if (unit < blocks_.size()) return blocks_.step(unit) < lane.open.step;
  return std::exchange(rows_step_, lane.open.step) < lane.open.step;
}

Task::Item Shard::MakeItem(Lane& lane, Task::Kind kind, size_t index) {
  std::vector<Lane::Contribution>& contributions = lane.blocks[index].contributions;
  Task::Item item{.index = index, .size = program_.blocks(index).size()};
  for (uint32_t member = 0; member < lane.size; ++member) {
    if (IsAbsent(*lane.open.commits[member], program_.blocks(index).tensor())) continue;
    item.parts.push_back(
        {lane.first + member, contributions[member].values, lane.WeightOf(member)});
  }
  if (kind == Task::kUpdate) {
    std::fill(contributions.begin(), contributions.end(), Lane::Contribution());
    if (!IsDue(lane, index)) item.parts.clear();
  }
  if (item.parts.empty()) return item;
  if (TensorOf(index).rule() == v1::TensorSpec::RULE_ASSIGN) {
    item.new_weights = item.parts.front().values;
    item.parts.clear();
    return item;
  }
  if (kind == Task::kUpdate) {
    blocks_.BeginUpdate(item, *lane.open.hyperparameters, lane.open.global_norm.value_or(0));
  }
  return item;
}

void Shard::AdvanceRows(Lane& lane) {
  Lane::Step& open = lane.open;
  if (!has_tables() || open.hyperparameters == nullptr || open.merged_rows) return;
  std::vector<RowContribution> contributions;
  for (uint32_t member = 0; member < lane.size; ++member) {
    if (open.commits[member]->rows() && !open.rows[member]) return;
  }
  for (uint32_t member = 0; member < lane.size; ++member) {
    if (!open.commits[member]->rows()) continue;
    contributions.push_back({lane.first + member, lane.WeightOf(member)});
    for (const OwnedRows& rows : *open.rows[member])
      contributions.back().tables.push_back(rows.view());
  }
  open.merged_rows = rows_.tables().Merge(contributions);
  if (!lane.clips()) return UpdateRows(lane);
  const auto sums = rows_.tables().SumsOfSquares(*open.merged_rows, open.step);
  if (!sums.ok()) return output_.failure.Update(sums.status());
  for (size_t table = 0; table < rows_.tables().size(); ++table) {
    const Range buckets = rows_.place().Buckets(table);
    const auto first = sums->begin() + table * kBuckets;
    open.norms.mutable_sums()->Add(first + buckets.begin, first + buckets.end);
  }
  ++open.summed;
}

void Shard::UpdateRows(Lane& lane) {
  Lane::Step& open = lane.open;
  ++open.updated;
  if (!open.works || !IsDue(lane, blocks_.size())) return;
  output_.failure.Update(
      rows_.tables().Apply(*open.merged_rows, {*open.hyperparameters, open.global_norm.value_or(0),
                                               open.step, ++row_updates_ / lanes_.size()}));
}

absl::Status Shard::SetGlobalNorm(uint32_t trainer, uint64_t step, double sum_of_squares) {
  Lane& lane = LaneOf(trainer);
  GW_RETURN_IF_ERROR(lane.CheckNotAhead(step));
  if (step < lane.open.step || lane.open.global_norm || (blocks_.size() == 0 && !has_tables())) {
    return absl::OkStatus();
  }
  if (!std::isfinite(sum_of_squares) || sum_of_squares < 0) {
    return Invalid("its sum is ", sum_of_squares);
  }
  lane.open.global_norm = sum_of_squares;
  Conclude(lane);
  ReleaseRefreshes();
  return absl::OkStatus();
}

// The norm may have come first, by way of another copy.
void Shard::ClipIfDue(Lane& lane) {
  Lane::Step& open = lane.open;
  if (!open.norms_published || !open.global_norm || std::exchange(open.clipped, true)) return;
  QueueUpdates(lane, AllIndices());
  if (has_tables()) UpdateRows(lane);
}

absl::Status Shard::Blame(const Lane& lane, const Task::Item& item) const {
  const std::string tensor = Printable(TensorOf(item.index).name());
  for (const Task::Part& part : item.parts) {
    if (!AllFinite({part.values.get(), item.size}))
      return NotFinite(tensor, lane.open.step, part.trainer);
  }
  return NotFinite(tensor, lane.open.step, std::nullopt);
}

void Shard::TaskDone(Task task) {
  if (!task.status.ok()) return output_.failure.Update(task.status);
  Lane& lane = LaneOf(task.lane);
  std::map<uint32_t, std::vector<size_t>> next_in_line;
  lane.busy -= task.items.size();
  for (Task::Item& item : task.items) {
    if (!item.finite) return output_.failure.Update(Blame(lane, item));
    if (task.kind == Task::kSumSquares) {
      lane.open.norms.set_sums(item.index, item.sum_of_squares);
      ++lane.open.summed;
      continue;
    }
    blocks_.EndUpdate(item, program_.relaxed() ? std::nullopt : std::optional(lane.open.step));
    std::vector<uint32_t>& queue = queues_[item.index];
    queue.erase(queue.begin());
    if (!queue.empty()) next_in_line[queue.front()].push_back(item.index);
    Lane::Block& block = lane.blocks[item.index];
    block.version = lane.open.step;
    ++lane.open.updated;
    if (const uint64_t changes = blocks_.changes(item.index);
        std::exchange(block.changes, changes) != changes) {
      SendValues(AudienceOf(lane), lane.open.step, item.index);
    } else {
      LastValues(AudienceOf(lane), lane.open.step)
          .header.mutable_values()
          ->add_unchanged(program_.blocks(item.index).id());
    }
  }
  for (const auto& [next, indices] : next_in_line) Schedule(LaneOf(next), Task::kUpdate, indices);
  Conclude(lane);
  ReleaseRefreshes();
}

void Shard::Conclude(Lane& lane) {
  Lane::Step& open = lane.open;
  const size_t units = blocks_.size() + has_tables();
  if (open.hyperparameters == nullptr) return;
  if (units > 0 && open.summed == units && !std::exchange(open.norms_published, true)) {
    SendNorms(AudienceOf(lane), open);
  }
  ClipIfDue(lane);
  if (open.updated < units) return;
  open.totals.set_leaving(leaving_);
  if (program_.relaxed()) {
    progress_.Record(lane.first, *open.commits[0]);
  } else {
    sync_steps_ += open.works;
  }
  if (lane.first == 0 && rows_.place().pserver == 0) progress_.MoveReportsTo(open.totals);
  *LastValues(AudienceOf(lane), open.step).header.mutable_values()->mutable_totals() = open.totals;
  lane.OpenNextStep();
}

std::optional<uint32_t> Shard::AudienceOf(const Lane& lane) const {
  return program_.relaxed() ? std::optional(lane.first) : std::nullopt;
}

Shard::Message& Shard::LastValues(std::optional<uint32_t> to, uint64_t step) {
  std::vector<Message>& messages = output_.messages;
  if (messages.empty() || !messages.back().header.has_values() ||
      messages.back().header.step() != step || messages.back().to != to) {
    messages.push_back({.to = to});
    messages.back().header.set_step(step);
    messages.back().header.mutable_values();
  }
  return messages.back();
}

void Shard::SendValues(std::optional<uint32_t> to, uint64_t step, size_t index) {
  if (const Message& last = LastValues(to, step); last.payload.size() >= kMessageTargetBytes) {
    Message next{.header = last.header, .to = to};
    next.header.mutable_values()->Clear();
    output_.messages.push_back(std::move(next));
  }
  Message& message = output_.messages.back();
  message.header.mutable_values()->add_blocks(program_.blocks(index).id());
  message.payload.Append(blocks_.Weights(index, step));
  message.turn = TurnWith(message.turn, program_, program_.blocks(index));
}

void Shard::SendNorms(std::optional<uint32_t> to, const Lane::Step& step) {
  v1::PserverMessage& header = output_.messages.emplace_back(Message{.to = to}).header;
  header.set_step(step.step);
  *header.mutable_block_norms() = step.norms;
}

absl::Status Shard::Pull(uint32_t trainer, uint64_t step, const v1::Pull& pull) {
  const Lane& lane = LaneOf(trainer);
  GW_RETURN_IF_ERROR(lane.CheckNotAhead(step));
  GW_ASSIGN_OR_RETURN(const auto indices, blocks_.Locate(pull.blocks(), nullptr));
  if (step < lane.previous.step) return absl::OkStatus();
  const Lane::Step& record = step == lane.open.step ? lane.open : lane.previous;
  if (record.norms_published) SendNorms(trainer, record);
  for (const size_t index : indices) {
    if (lane.blocks[index].version == step) SendValues(trainer, step, index);
  }
  if (step == lane.previous.step) {
    *LastValues(trainer, step).header.mutable_values()->mutable_totals() = record.totals;
  }
  return absl::OkStatus();
}

}  // namespace gradwire::pserver
