#include "pserver/core/shard.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/optimizer/hyperparameters.h"
#include "common/plan/limits.h"

namespace gradwire::pserver {
namespace {

bool IsAbsent(const v1::Commit& commit, uint32_t tensor) {
  return std::binary_search(commit.absent().begin(), commit.absent().end(), tensor);
}

uint32_t RevisionOf(const v1::Commit& commit, uint32_t tensor) {
  const auto found = commit.revisions().find(tensor);
  return found == commit.revisions().end() ? 0 : found->second;
}

// The Values message of `step` at the end of `messages`, which is added if need be.
Shard::Message& LastValues(uint64_t step, std::vector<Shard::Message>& messages) {
  if (messages.empty() || !messages.back().header.has_values() ||
      messages.back().header.step() != step) {
    messages.emplace_back().header.set_step(step);
  }
  return messages.back();
}

Shard::Message NormsMessage(uint64_t step, const v1::BlockNorms& norms) {
  Shard::Message message;
  message.header.set_step(step);
  *message.header.mutable_block_norms() = norms;
  return message;
}

}  // namespace

Shard::Shard(v1::PserverProgram program, uint32_t trainers)
    : program_(std::move(program)),
      trainers_(trainers),
      blocks_(program_.blocks_size(), Block{.contributions = std::vector<Contribution>(trainers)}),
      uninitialized_(blocks_.size()) {
  OpenStep(1);
}

const v1::TensorSpec& Shard::TensorOf(size_t index) const {
  return program_.tensors(program_.blocks(index).tensor());
}

std::vector<size_t> Shard::AllIndices() const {
  std::vector<size_t> indices(blocks_.size());
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

absl::StatusOr<std::vector<size_t>> Shard::Locate(const Ids& ids, const Payload* payload) const {
  const auto& blocks = program_.blocks();
  if (ids.size() > blocks.size()) return Invalid("it lists more blocks than this shard has");
  std::vector<size_t> indices;
  size_t bytes = 0;
  for (const uint32_t id : ids) {
    const auto found = std::partition_point(blocks.begin(), blocks.end(),
                                            [id](const v1::Block& b) { return b.id() < id; });
    if (found == blocks.end() || found->id() != id) {
      return Invalid("block ", id, " is not on this pserver");
    }
    indices.push_back(found - blocks.begin());
    bytes += found->size() * sizeof(float);
  }
  if (payload != nullptr && payload->size() != bytes) {
    return Invalid("its blocks take ", bytes, " bytes, but its payload has ", payload->size());
  }
  return indices;
}

absl::StatusOr<Floats> Shard::Receive(size_t index, PayloadReader& reader) {
  const size_t size = program_.blocks(index).size();
  GW_ASSIGN_OR_RETURN(Floats values, pool_.Take(size));
  reader.CopyTo(values.get(), size * sizeof(float));
  return values;
}

absl::Status Shard::CheckNotAhead(uint64_t step) const {
  if (step <= open_.step) return absl::OkStatus();
  return Invalid("it is for step ", step, " while step ", open_.step, " is open");
}

absl::Status Shard::Initialize(const v1::Initialize& initialize, const Payload& payload) {
  GW_ASSIGN_OR_RETURN(const auto indices, Locate(initialize.blocks(), &payload));
  PayloadReader reader(payload);
  for (const size_t index : indices) {
    if (blocks_[index].weights) {
      reader.Skip(program_.blocks(index).size() * sizeof(float));
      continue;
    }
    GW_ASSIGN_OR_RETURN(blocks_[index].weights, Receive(index, reader));
    --uninitialized_;
  }
  return absl::OkStatus();
}

absl::Status Shard::Push(uint32_t trainer, uint64_t step, const v1::Push& push,
                         const Payload& payload) {
  GW_RETURN_IF_ERROR(CheckNotAhead(step));
  GW_ASSIGN_OR_RETURN(const auto indices, Locate(push.blocks(), &payload));
  if (push.revisions_size() != push.blocks_size()) {
    return Invalid("it needs one revision for each block");
  }
  if (step < open_.step) return absl::OkStatus();
  const std::optional<v1::Commit>& commit = open_.commits[trainer];
  for (size_t i = 0; commit && i < indices.size(); ++i) {
    const uint32_t tensor = program_.blocks(indices[i]).tensor();
    if (!IsAbsent(*commit, tensor) && push.revisions(i) > RevisionOf(*commit, tensor)) {
      return Invalid("block ", push.blocks(i), " has a later revision than its commit");
    }
  }

  PayloadReader reader(payload);
  for (size_t i = 0; i < indices.size(); ++i) {
    Block& block = blocks_[indices[i]];
    Contribution& contribution = block.contributions[trainer];
    if (block.sealed || (contribution.values && contribution.revision >= push.revisions(i))) {
      reader.Skip(program_.blocks(indices[i]).size() * sizeof(float));
      continue;
    }
    GW_ASSIGN_OR_RETURN(contribution.values, Receive(indices[i], reader));
    contribution.revision = push.revisions(i);
  }
  Advance(indices);
  return absl::OkStatus();
}

absl::Status Shard::CheckCommit(uint32_t trainer, const v1::Commit& commit) const {
  GW_RETURN_IF_ERROR(ValidateHyperparameters(commit.hyperparameters()));
  if (previous_.hyperparameters != nullptr) {
    GW_RETURN_IF_ERROR(CheckSameKinds(*previous_.hyperparameters, commit.hyperparameters()));
  }
  if (!std::isfinite(commit.weight()) || commit.weight() < 0) {
    return Invalid("its weight is ", commit.weight());
  }
  if (!commit.absent().empty() &&
      *commit.absent().rbegin() >= static_cast<size_t>(program_.tensors_size())) {
    return Invalid("there is no tensor ", *commit.absent().rbegin());
  }
  for (size_t i = 0; i < blocks_.size(); ++i) {
    const v1::TensorSpec& spec = TensorOf(i);
    if (spec.rule() == v1::TensorSpec::RULE_OPTIMIZE &&
        spec.group() >= static_cast<size_t>(commit.hyperparameters().groups_size())) {
      return Invalid("it has no optimizer for tensor ", Printable(spec.name()));
    }
    const uint32_t tensor = program_.blocks(i).tensor();
    if (!IsAbsent(commit, tensor) &&
        blocks_[i].contributions[trainer].revision > RevisionOf(commit, tensor)) {
      return Invalid("it names a revision of ", Printable(spec.name()), " that has been replaced");
    }
  }
  return absl::OkStatus();
}

absl::Status Shard::Commit(uint32_t trainer, uint64_t step, const v1::Commit& commit) {
  GW_RETURN_IF_ERROR(CheckNotAhead(step));
  if (step < open_.step || HasCommitted(trainer)) return absl::OkStatus();
  v1::Commit sorted = commit;
  std::sort(sorted.mutable_absent()->begin(), sorted.mutable_absent()->end());
  GW_RETURN_IF_ERROR(CheckCommit(trainer, sorted));
  open_.commits[trainer] = std::move(sorted);
  const auto present = [](const auto& entry) { return entry.has_value(); };
  if (std::all_of(open_.commits.begin(), open_.commits.end(), present)) OnAllCommitted();
  return absl::OkStatus();
}

void Shard::OnAllCommitted() {
  const v1::Hyperparameters& first = open_.commits[0]->hyperparameters();
  const std::string expected = first.SerializeAsString();
  double weights = 0;
  for (uint32_t trainer = 0; trainer < trainers_; ++trainer) {
    const v1::Commit& commit = *open_.commits[trainer];
    if (commit.hyperparameters().SerializeAsString() != expected) {
      output_.failure =
          Refused("the trainers disagree at step ", open_.step, ": trainer 0 has {",
                  Printable(first.ShortDebugString()), "} but trainer ", trainer, " has {",
                  Printable(commit.hyperparameters().ShortDebugString()), "}");
      return;
    }
    weights += commit.weight();
    open_.totals.set_loss_sum(open_.totals.loss_sum() + commit.loss_sum());
    open_.totals.set_samples(open_.totals.samples() + commit.samples());
  }
  open_.hyperparameters = &first;
  if (first.average() && weights > 0) open_.weight_divisor = weights;
  if (first.clip_norm() > 0) open_.norms.mutable_sums()->Resize(blocks_.size(), 0);
  Advance(AllIndices());
  FinishStepIfDone();
}

void Shard::Advance(const std::vector<size_t>& indices) {
  if (open_.hyperparameters == nullptr) return;
  std::vector<size_t> sealed;
  for (const size_t index : indices) {
    Block& block = blocks_[index];
    const uint32_t tensor = program_.blocks(index).tensor();
    bool complete = !block.sealed;
    for (uint32_t trainer = 0; complete && trainer < trainers_; ++trainer) {
      const v1::Commit& commit = *open_.commits[trainer];
      const Contribution& contribution = block.contributions[trainer];
      complete = IsAbsent(commit, tensor) ||
                 (contribution.values && contribution.revision == RevisionOf(commit, tensor));
    }
    if (!complete) continue;
    block.sealed = true;
    sealed.push_back(index);
  }
  Schedule(open_.hyperparameters->clip_norm() > 0 ? Task::kSumSquares : Task::kUpdate, sealed);
}

void Shard::Schedule(Task::Kind kind, const std::vector<size_t>& indices) {
  size_t bytes = kMessageTargetBytes;
  for (const size_t index : indices) {
    if (bytes >= kMessageTargetBytes) {
      output_.tasks.push_back({kind, pool_});
      bytes = 0;
    }
    output_.tasks.back().items.push_back(MakeItem(kind, index));
    bytes += program_.blocks(index).size() * sizeof(float);
  }
}

Task::Item Shard::MakeItem(Task::Kind kind, size_t index) {
  Block& block = blocks_[index];
  Task::Item item{.index = index, .size = program_.blocks(index).size()};
  for (uint32_t trainer = 0; trainer < trainers_; ++trainer) {
    const v1::Commit& commit = *open_.commits[trainer];
    if (IsAbsent(commit, program_.blocks(index).tensor())) continue;
    item.parts.push_back({trainer, block.contributions[trainer].values,
                          static_cast<float>(commit.weight() / open_.weight_divisor)});
  }
  if (kind == Task::kUpdate) {
    std::fill(block.contributions.begin(), block.contributions.end(), Contribution());
  }
  if (item.parts.empty()) return item;
  if (TensorOf(index).rule() == v1::TensorSpec::RULE_ASSIGN) {
    item.new_weights = item.parts.front().values;
    item.parts.clear();
    return item;
  }
  if (kind == Task::kSumSquares) return item;

  item.rule = RuleFor(*open_.hyperparameters, TensorOf(index).group(), ++block.updates,
                      open_.global_norm.value_or(0));
  item.weights = block.weights;
  item.slots = block.slots;
  return item;
}

absl::Status Shard::SetGlobalNorm(uint64_t step, double sum_of_squares) {
  GW_RETURN_IF_ERROR(CheckNotAhead(step));
  if (step < open_.step || open_.global_norm || blocks_.empty()) return absl::OkStatus();
  if (!open_.norms_published) return Invalid("this shard has not published its norms");
  if (!std::isfinite(sum_of_squares) || sum_of_squares < 0) {
    return Invalid("its sum is ", sum_of_squares);
  }
  open_.global_norm = sum_of_squares;
  Schedule(Task::kUpdate, AllIndices());
  return absl::OkStatus();
}

absl::Status Shard::Blame(const Task::Item& item) const {
  const std::string tensor = Printable(TensorOf(item.index).name());
  for (const Task::Part& part : item.parts) {
    if (!AllFinite({part.values.get(), item.size}))
      return NotFinite(tensor, open_.step, part.trainer);
  }
  return NotFinite(tensor, open_.step, std::nullopt);
}

void Shard::TaskDone(Task task) {
  if (!task.status.ok()) return output_.failure.Update(task.status);
  for (Task::Item& item : task.items) {
    if (!item.finite) return output_.failure.Update(Blame(item));
    if (task.kind == Task::kSumSquares) {
      open_.norms.set_sums(item.index, item.sum_of_squares);
      ++open_.summed;
      continue;
    }
    Block& block = blocks_[item.index];
    if (item.new_weights) block.weights = std::move(item.new_weights);
    if (item.slots[0]) block.slots = std::move(item.slots);
    block.version = open_.step;
    ++open_.updated;
    AppendValues(open_.step, item.index, output_.messages);
  }
  if (task.kind == Task::kSumSquares && open_.summed == blocks_.size()) {
    open_.norms_published = true;
    output_.messages.push_back(NormsMessage(open_.step, open_.norms));
  }
  FinishStepIfDone();
}

void Shard::FinishStepIfDone() {
  if (open_.updated < blocks_.size()) return;
  *LastValues(open_.step, output_.messages).header.mutable_values()->mutable_totals() =
      open_.totals;
  previous_ = std::move(open_);
  OpenStep(previous_.step + 1);
}

void Shard::OpenStep(uint64_t step) {
  open_ = Step{.step = step, .commits = std::vector<std::optional<v1::Commit>>(trainers_)};
  for (Block& block : blocks_) block.sealed = false;
}

void Shard::AppendValues(uint64_t step, size_t index, std::vector<Message>& messages) const {
  if (!messages.empty() && messages.back().payload.size() >= kMessageTargetBytes) {
    messages.emplace_back().header.set_step(step);
    messages.back().header.mutable_values();
  }
  Message& message = LastValues(step, messages);
  const v1::Block& block = program_.blocks(index);
  const Floats& weights = blocks_[index].weights;
  message.header.mutable_values()->add_blocks(block.id());
  message.payload.Append({AsBytes(absl::MakeSpan(weights.get(), block.size())), weights});
}

absl::StatusOr<std::vector<Shard::Message>> Shard::Pull(uint64_t step, const v1::Pull& pull) const {
  GW_RETURN_IF_ERROR(CheckNotAhead(step));
  GW_ASSIGN_OR_RETURN(const auto indices, Locate(pull.blocks(), nullptr));
  std::vector<Message> messages;
  if (step < previous_.step) return messages;
  const Step& record = step == open_.step ? open_ : previous_;
  if (record.norms_published) messages.push_back(NormsMessage(step, record.norms));
  for (const size_t index : indices) {
    if (blocks_[index].version == step) AppendValues(step, index, messages);
  }
  if (step == previous_.step) {
    *LastValues(step, messages).header.mutable_values()->mutable_totals() = record.totals;
  }
  return messages;
}

}  // namespace gradwire::pserver
