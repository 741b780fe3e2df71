#include "pserver/core/step_aggregator.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>
#include <cmath>

#include "common/base/invariant.h"
#include "common/base/report.h"
#include "common/plan/codec.h"
#include "common/rows/encoding.h"

namespace gradwire::pserver {
namespace {

// The part of a commit that counts. The figures of one that does no work do not.
wire::Commit Essentials(const wire::Commit& commit) {
  wire::Commit kept;
  if (Works(commit)) {
    kept = commit;
    std::ranges::sort(*kept.mutable_absent());
  }
  if (commit.has_refresh()) kept.set_refresh(commit.refresh());
  kept.set_activity(commit.activity());
  kept.set_meeting(commit.meeting());
  kept.set_note(commit.note());
  *kept.mutable_resyncs() = commit.resyncs();
  return kept;
}

std::string HowItUpdates(const wire::Commit& commit) {
  return absl::StrCat("{", Printable(commit.hyperparameters().ShortDebugString()), "}",
                      commit.continues() ? " to continue the last step" : "",
                      commit.skips_tables() ? " without the tables" : "");
}

// The same bytes for commits that update in the same way, whatever the order of their maps.
std::string UpdateKey(const wire::Commit& commit) {
  std::string key = {commit.continues(), commit.skips_tables()};
  {
    google::protobuf::io::StringOutputStream appender(&key);
    google::protobuf::io::CodedOutputStream stream(&appender);
    stream.SetSerializationDeterministic(true);
    commit.hyperparameters().SerializeToCodedStream(&stream);
  }
  return key;
}

}  // namespace

absl::StatusOr<std::vector<size_t>> LocateBlocks(
    const v1::PserverProgram& program, const google::protobuf::RepeatedField<uint32_t>& ids) {
  const auto& blocks = program.blocks();
  if (ids.size() > blocks.size()) return Invalid("it lists more blocks than this pserver has");
  std::vector<size_t> positions;
  for (const uint32_t id : ids) {
    const auto found = std::partition_point(blocks.begin(), blocks.end(),
                                            [id](const v1::Block& b) { return b.id() < id; });
    if (found == blocks.end() || found->id() != id)
      return Invalid("block ", id, " is not on this pserver");
    positions.push_back(found - blocks.begin());
  }
  return positions;
}

StepAggregator::StepAggregator(const Partition& partition, uint32_t first_slice,
                               std::vector<uint32_t> owners, uint64_t step)
    : partition_(&partition),
      first_slice_(first_slice),
      owners_(std::move(owners)),
      step_(step - 1) {
  OpenNextStep();
}

void StepAggregator::OpenNextStep() {
  ++step_;
  slices_.assign(owners_.size(), {.gradients = std::vector<Gradient>(partition_->block_count())});
  sealed_.assign(partition_->block_count(), false);
}

absl::Status StepAggregator::CheckOwner(uint32_t slice, uint32_t trainer) const {
  if (slice - first_slice_ < owners_.size() && owners_[slice - first_slice_] == trainer)
    return absl::OkStatus();
  return Invalid("slice ", slice, " is not trainer ", trainer, "'s");
}

bool StepAggregator::Promises(const wire::Commit& commit, size_t block) const {
  return Works(commit) &&
         !std::ranges::binary_search(commit.absent(), partition_->program().blocks(block).tensor());
}

uint32_t StepAggregator::RevisionOf(const wire::Commit& commit, size_t block) const {
  const auto found = commit.revisions().find(partition_->program().blocks(block).tensor());
  return found == commit.revisions().end() ? 0 : found->second;
}

absl::StatusOr<std::vector<size_t>> StepAggregator::AddPush(uint32_t number, const wire::Push& push,
                                                            const Payload& payload) {
  const v1::PserverProgram& program = partition_->program();
  Slice& slice = slices_[number - first_slice_];
  GW_ASSIGN_OR_RETURN(std::vector<size_t> blocks, LocateBlocks(program, push.blocks()));
  size_t bytes = 0;
  for (const size_t block : blocks) bytes += BlockCodec(program, program.blocks(block)).bytes();
  if (payload.size() != bytes)
    return Invalid("its blocks take ", bytes, " bytes, but its payload has ", payload.size());
  if (push.revisions_size() != push.blocks_size())
    return Invalid("it needs one revision for each block");
  for (size_t i = 0; slice.committed && i < blocks.size(); ++i) {
    if (Promises(slice.commit, blocks[i]) &&
        push.revisions(i) > RevisionOf(slice.commit, blocks[i]))
      return Invalid("block ", push.blocks(i), " has a later revision than its commit");
  }

  PayloadReader reader(payload);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const v1::Block& block = program.blocks(blocks[i]);
    const BlockCodec codec(program, block);
    Gradient& gradient = slice.gradients[blocks[i]];
    if (sealed_[blocks[i]] || (gradient.values && gradient.revision >= push.revisions(i))) {
      reader.Skip(codec.bytes());
      continue;
    }
    GW_ASSIGN_OR_RETURN(gradient.values, TakeGradient(block, reader, payload.size()));
    gradient.revision = push.revisions(i);
  }
  return blocks;
}

absl::StatusOr<ConstFloats> StepAggregator::TakeGradient(const v1::Block& block,
                                                         PayloadReader& reader,
                                                         size_t payload_bytes) const {
  const BlockCodec codec(partition_->program(), block);
  const Payload own = reader.Take(codec.bytes());
  // Keeping a part of a payload may keep all of its memory, so a small part is copied.
  if (codec.is_exact() && own.chunks().size() == 1 && own.size() >= payload_bytes / 4) {
    const auto& [bytes, owner] = own.chunks()[0];
    if (owner && reinterpret_cast<uintptr_t>(bytes.data()) % alignof(float) == 0)
      return ConstFloats(owner, reinterpret_cast<const float*>(bytes.data()));
  }
  GW_ASSIGN_OR_RETURN(Floats values, partition_->memory()->Allocate(block.size()));
  PayloadReader own_reader(own);
  codec.Decode(own_reader, values.get());
  return values;
}

absl::Status StepAggregator::AddRows(uint32_t number, const wire::PushRows& push,
                                     const Payload& payload) {
  Slice& slice = slices_[number - first_slice_];
  if (slice.rows) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(
      slice.rows, ParseRows(push.rows(), payload, partition_->program(), RowContents::kGradients));
  return absl::OkStatus();
}

absl::Status StepAggregator::CheckCommit(const Slice& slice, const wire::Commit& commit) const {
  GW_RETURN_IF_ERROR(partition_->CheckHyperparameters(commit.hyperparameters()));
  if (!std::isfinite(commit.weight()) || commit.weight() < 0)
    return Invalid("its weight is ", commit.weight());
  if (!commit.absent().empty() &&
      *commit.absent().rbegin() >= uint32_t(partition_->program().tensors_size())) {
    return Invalid("there is no tensor ", *commit.absent().rbegin());
  }
  for (size_t block = 0; block < sealed_.size(); ++block) {
    if (Promises(commit, block) && slice.gradients[block].revision > RevisionOf(commit, block)) {
      return Invalid("it names a revision of ", Printable(partition_->TensorOf(block).name()),
                     " that has been replaced");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> StepAggregator::AddCommit(uint32_t number, const wire::Commit& commit) {
  Slice& slice = slices_[number - first_slice_];
  if (slice.committed) return false;
  GW_RETURN_IF_ERROR(CheckNote(commit.note()));
  wire::Commit kept = Essentials(commit);
  if (Works(kept)) GW_RETURN_IF_ERROR(CheckCommit(slice, kept));
  slice.commit = std::move(kept);
  return slice.committed = true;
}

bool StepAggregator::all_committed() const {
  return std::ranges::all_of(slices_, &Slice::committed);
}

bool StepAggregator::HasCommitted(uint32_t trainer) const {
  for (size_t i = 0; i < slices_.size(); ++i) {
    if (owners_[i] == trainer && slices_[i].committed) return true;
  }
  return false;
}

bool StepAggregator::IsReady(const Slice& slice, size_t block) const {
  const Gradient& gradient = slice.gradients[block];
  return slice.committed &&
         (!Promises(slice.commit, block) ||
          (gradient.values && gradient.revision == RevisionOf(slice.commit, block)));
}

bool StepAggregator::HasAllOf(uint32_t trainer) const {
  for (size_t i = 0; i < slices_.size(); ++i) {
    const Slice& slice = slices_[i];
    if (owners_[i] != trainer) continue;
    if (!slice.committed || (slice.commit.rows() && !slice.rows)) return false;
    for (size_t block = 0; block < sealed_.size(); ++block) {
      if (!sealed_[block] && !IsReady(slice, block)) return false;
    }
  }
  return true;
}

bool StepAggregator::IsPostponed() const {
  return std::ranges::any_of(slices_, [this](const Slice& slice) {
    const wire::Commit& commit = slice.commit;
    return commit.meeting() || (Works(commit) && commit.agenda() != lead().agenda());
  });
}

absl::StatusOr<wire::StepTotals> StepAggregator::Tally(uint64_t job_step) {
  const auto activity = [](const Slice& slice) { return slice.commit.activity(); };
  lead_ = std::ranges::min_element(slices_, {}, activity) - slices_.begin();
  const std::string agreed = UpdateKey(lead());
  const bool has_notes =
      std::ranges::any_of(slices_, [](const Slice& slice) { return !slice.commit.note().empty(); });
  wire::StepTotals totals;
  totals.set_activity(lead().activity());
  totals.set_postponed(IsPostponed());
  applies_ = Works(lead()) && !totals.postponed();
  measures_ = keeps_gradient_ = false;
  for (size_t i = 0; i < slices_.size(); ++i) {
    const wire::Commit& commit = slices_[i].commit;
    if (owners_[i] == 0) totals.mutable_resyncs()->MergeFrom(commit.resyncs());
    if (has_notes) totals.add_notes(commit.note());
    if (!applies_ || !Works(commit)) continue;
    if (i != lead_ && UpdateKey(commit) != agreed) {
      return Refused("the trainers disagree at step ", job_step, ": trainer ", owners_[lead_],
                     " has ", HowItUpdates(lead()), " but trainer ", owners_[i], " has ",
                     HowItUpdates(commit));
    }
    measures_ |= Measures(commit);
    keeps_gradient_ |= commit.keep_gradient();
    totals.set_weight(totals.weight() + commit.weight());
    totals.set_loss_sum(totals.loss_sum() + commit.loss_sum());
    totals.set_samples(totals.samples() + commit.samples());
    totals.set_busy_seconds(std::max(totals.busy_seconds(), commit.busy_seconds()));
  }
  weight_divisor_ = lead().hyperparameters().average() && totals.weight() > 0 ? totals.weight() : 1;
  return totals;
}

std::vector<size_t> StepAggregator::SealReady(const std::vector<size_t>& blocks) {
  std::vector<size_t> complete;
  for (const size_t block : blocks) {
    const auto is_ready = [&](const Slice& slice) { return IsReady(slice, block); };
    if (sealed_[block] || !std::ranges::all_of(slices_, is_ready)) continue;
    sealed_[block] = true;
    complete.push_back(block);
  }
  return complete;
}

std::vector<BlockUpdate::Gradient> StepAggregator::GradientsOf(size_t block, bool release) {
  std::vector<BlockUpdate::Gradient> gradients;
  for (size_t i = 0; i < slices_.size(); ++i) {
    ConstFloats& values = slices_[i].gradients[block].values;
    if (applies_ && Promises(slices_[i].commit, block))
      gradients.push_back({owners_[i], values, WeightOf(slices_[i])});
    if (release) values = nullptr;
  }
  return gradients;
}

std::optional<std::vector<RowContribution>> StepAggregator::RowContributions() const {
  std::vector<RowContribution> contributions;
  for (size_t i = 0; i < slices_.size(); ++i) {
    const Slice& slice = slices_[i];
    if (!slice.commit.rows()) continue;
    if (!slice.rows) return std::nullopt;
    if (!applies_ || lead().skips_tables()) continue;
    contributions.push_back({owners_[i], WeightOf(slice)});
    for (const OwnedRows& rows : *slice.rows) contributions.back().tables.push_back(rows.view());
  }
  return contributions;
}

absl::Status StepAggregator::CheckInvariants() const {
  GW_INVARIANT(all_committed() || std::ranges::count(sealed_, true) == 0);
  for (const Slice& slice : slices_) {
    for (size_t block = 0; slice.committed && block < sealed_.size(); ++block) {
      GW_INVARIANT(!Promises(slice.commit, block) ||
                   slice.gradients[block].revision <= RevisionOf(slice.commit, block));
    }
  }
  return absl::OkStatus();
}

}  // namespace gradwire::pserver
