#include "pserver/core/step_aggregator.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>
#include <cmath>
#include <map>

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
    if (kept.has_exchange()) std::ranges::sort(*kept.mutable_exchange()->mutable_blocks());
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

StepAggregator::StepAggregator(const Partition& partition, uint32_t first_share,
                               std::vector<Share> shares, SliceRun root, uint64_t step)
    : partition_(&partition),
      first_share_(first_share),
      shares_(std::move(shares)),
      root_(root),
      step_(step - 1) {
  OpenNextStep();
}

void StepAggregator::OpenNextStep() {
  ++step_;
  contributions_.assign(shares_.size(),
                        {.gradients = std::vector<Gradient>(partition_->block_count())});
  sealed_.assign(partition_->block_count(), false);
}

absl::Status StepAggregator::CheckOwner(uint32_t share, uint32_t trainer) const {
  if (share - first_share_ < shares_.size() && shares_[share - first_share_].rank == trainer)
    return absl::OkStatus();
  return Invalid("share ", share, " is not this trainer's");
}

bool StepAggregator::Promises(const wire::Commit& commit, size_t block) const {
  const v1::Block& own = partition_->program().blocks(block);
  return Works(commit) && Covers(commit, own.id()) &&
         !std::ranges::binary_search(commit.absent(), own.tensor());
}

uint32_t StepAggregator::RevisionOf(const wire::Commit& commit, size_t block) const {
  const auto found = commit.revisions().find(partition_->program().blocks(block).tensor());
  return found == commit.revisions().end() ? 0 : found->second;
}

absl::StatusOr<std::vector<size_t>> StepAggregator::AddPush(uint32_t number, const wire::Push& push,
                                                            const Payload& payload) {
  const v1::PserverProgram& program = partition_->program();
  Contribution& given = contributions_[number - first_share_];
  GW_ASSIGN_OR_RETURN(std::vector<size_t> blocks, LocateBlocks(program, push.blocks()));
  size_t bytes = 0;
  for (const size_t block : blocks) bytes += BlockCodec(program, program.blocks(block)).bytes();
  if (payload.size() != bytes)
    return Invalid("its blocks take ", bytes, " bytes, but its payload has ", payload.size());
  if (push.revisions_size() != push.blocks_size())
    return Invalid("it needs one revision for each block");
  for (size_t i = 0; given.committed && i < blocks.size(); ++i) {
    if (Promises(given.commit, blocks[i]) &&
        push.revisions(i) > RevisionOf(given.commit, blocks[i]))
      return Invalid("block ", push.blocks(i), " has a later revision than its commit");
  }

  PayloadReader reader(payload);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const v1::Block& block = program.blocks(blocks[i]);
    const BlockCodec codec(program, block);
    Gradient& gradient = given.gradients[blocks[i]];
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
  Contribution& given = contributions_[number - first_share_];
  if (given.rows) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(
      given.rows, ParseRows(push.rows(), payload, partition_->program(), RowContents::kGradients));
  return absl::OkStatus();
}

absl::Status StepAggregator::CheckCommit(const Contribution& given,
                                         const wire::Commit& commit) const {
  GW_RETURN_IF_ERROR(partition_->CheckHyperparameters(commit.hyperparameters()));
  if (!std::isfinite(commit.weight()) || commit.weight() < 0)
    return Invalid("its weight is ", commit.weight());
  if (commit.has_exchange() != partition_->program().geo())
    return Invalid("a commit has an exchange in mode geo, and in no other");
  if (commit.exchange().reports_size() > kMaxLocalSteps)
    return Invalid("it reports too many steps");
  if (!commit.absent().empty() &&
      *commit.absent().rbegin() >= uint32_t(partition_->program().tensors_size())) {
    return Invalid("there is no tensor ", *commit.absent().rbegin());
  }
  for (size_t block = 0; block < sealed_.size(); ++block) {
    if (Promises(commit, block) && given.gradients[block].revision > RevisionOf(commit, block)) {
      return Invalid("it names a revision of ", Printable(partition_->TensorOf(block).name()),
                     " that has been replaced");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> StepAggregator::AddCommit(uint32_t number, const wire::Commit& commit) {
  Contribution& given = contributions_[number - first_share_];
  if (given.committed) return false;
  GW_RETURN_IF_ERROR(CheckNote(commit.note()));
  wire::Commit kept = Essentials(commit);
  if (Works(kept)) GW_RETURN_IF_ERROR(CheckCommit(given, kept));
  given.commit = std::move(kept);
  return given.committed = true;
}

bool StepAggregator::all_committed() const {
  return std::ranges::all_of(contributions_, &Contribution::committed);
}

bool StepAggregator::HasCommitted(uint32_t trainer) const {
  for (size_t i = 0; i < contributions_.size(); ++i) {
    if (shares_[i].rank == trainer && contributions_[i].committed) return true;
  }
  return false;
}

bool StepAggregator::IsReady(const Contribution& given, size_t block) const {
  const Gradient& gradient = given.gradients[block];
  return given.committed &&
         (!Promises(given.commit, block) ||
          (gradient.values && gradient.revision == RevisionOf(given.commit, block)));
}

bool StepAggregator::HasAllOf(uint32_t trainer) const {
  for (size_t i = 0; i < contributions_.size(); ++i) {
    const Contribution& given = contributions_[i];
    if (shares_[i].rank != trainer) continue;
    if (!given.committed || (given.commit.rows() && !given.rows)) return false;
    for (size_t block = 0; block < sealed_.size(); ++block) {
      if (!sealed_[block] && !IsReady(given, block)) return false;
    }
  }
  return true;
}

bool StepAggregator::IsPostponed() const {
  return std::ranges::any_of(contributions_, [this](const Contribution& given) {
    const wire::Commit& commit = given.commit;
    return commit.meeting() || (Works(commit) && commit.agenda() != lead().agenda());
  });
}

absl::StatusOr<wire::StepTotals> StepAggregator::Tally(uint64_t job_step) {
  const auto activity = [](const Contribution& given) { return given.commit.activity(); };
  lead_ = std::ranges::min_element(contributions_, {}, activity) - contributions_.begin();
  const std::string agreed = UpdateKey(lead());
  const bool has_notes = std::ranges::any_of(
      contributions_, [](const Contribution& given) { return !given.commit.note().empty(); });
  wire::StepTotals totals;
  totals.set_activity(lead().activity());
  totals.set_postponed(IsPostponed());
  applies_ = Works(lead()) && !totals.postponed();
  measures_ = keeps_gradient_ = false;
  std::vector<double> losses;
  std::vector<uint32_t> first_slices;
  for (size_t i = 0; i < contributions_.size(); ++i) {
    const wire::Commit& commit = contributions_[i].commit;
    if (shares_[i].rank == 0) totals.mutable_resyncs()->MergeFrom(commit.resyncs());
    if (has_notes) totals.add_notes(commit.note());
    if (!applies_ || !Works(commit)) continue;
    if (i != lead_ && UpdateKey(commit) != agreed) {
      return Refused("the trainers disagree at step ", job_step, ": trainer ",
                     shares_[lead_].trainer, " has ", HowItUpdates(lead()), " but trainer ",
                     shares_[i].trainer, " has ", HowItUpdates(commit));
    }
    measures_ |= Measures(commit);
    keeps_gradient_ |= commit.keep_gradient();
    totals.set_weight(totals.weight() + commit.weight());
    losses.push_back(commit.loss_sum());
    first_slices.push_back(shares_[i].slices.first);
    totals.set_samples(totals.samples() + commit.samples());
    totals.set_busy_seconds(std::max(totals.busy_seconds(), commit.busy_seconds()));
  }
  totals.set_loss_sum(SumInBrackets(losses, BracketsOf(root_, first_slices)));
  if (lead().has_exchange()) TallyExchanges(totals);
  weight_divisor_ = lead().hyperparameters().average() && totals.weight() > 0 ? totals.weight() : 1;
  return totals;
}

void StepAggregator::TallyExchanges(wire::StepTotals& totals) const {
  std::map<uint64_t, wire::StepReport> by_step;
  totals.set_activity(wire::ACTIVITY_FINISHED);
  for (const Contribution& given : contributions_) {
    const wire::Exchange& exchange = given.commit.exchange();
    totals.set_activity(std::min(totals.activity(), exchange.activity()));
    totals.set_complete_steps(std::max(totals.complete_steps(), exchange.steps()));
    for (const wire::StepReport& report : exchange.reports()) {
      wire::StepReport& sum = by_step[report.step()];
      sum.set_step(report.step());
      sum.set_loss_sum(sum.loss_sum() + report.loss_sum());
      sum.set_samples(sum.samples() + report.samples());
    }
  }
  for (auto& [step, sum] : by_step) *totals.add_reports() = std::move(sum);
}

std::vector<size_t> StepAggregator::SealReady(const std::vector<size_t>& blocks) {
  std::vector<size_t> complete;
  for (const size_t block : blocks) {
    const auto is_ready = [&](const Contribution& given) { return IsReady(given, block); };
    if (sealed_[block] || !std::ranges::all_of(contributions_, is_ready)) continue;
    sealed_[block] = true;
    complete.push_back(block);
  }
  return complete;
}

std::vector<BlockUpdate::Gradient> StepAggregator::GradientsOf(size_t block, bool release) {
  std::vector<BlockUpdate::Gradient> gradients;
  std::vector<uint32_t> first_slices;
  for (size_t i = 0; i < contributions_.size(); ++i) {
    ConstFloats& values = contributions_[i].gradients[block].values;
    if (applies_ && Promises(contributions_[i].commit, block)) {
      gradients.push_back({shares_[i].trainer, values, WeightOf(contributions_[i])});
      if (root_.count > 0) first_slices.push_back(shares_[i].slices.first);
    }
    if (release) values = nullptr;
  }
  for (size_t i = 0; const Brackets& brackets : BracketsOf(root_, first_slices))
    gradients[i++].brackets = brackets;
  return gradients;
}

std::optional<std::vector<RowContribution>> StepAggregator::RowContributions() const {
  std::vector<RowContribution> contributions;
  for (size_t i = 0; i < contributions_.size(); ++i) {
    const Contribution& given = contributions_[i];
    if (!given.commit.rows()) continue;
    if (!given.rows) return std::nullopt;
    if (!applies_ || lead().skips_tables()) continue;
    contributions.push_back({shares_[i].trainer, WeightOf(given), {}, shares_[i].slices.first});
    for (const OwnedRows& rows : *given.rows) contributions.back().tables.push_back(rows.view());
  }
  return contributions;
}

absl::Status StepAggregator::CheckInvariants() const {
  GW_INVARIANT(all_committed() || std::ranges::count(sealed_, true) == 0);
  for (const Contribution& given : contributions_) {
    for (size_t block = 0; given.committed && block < sealed_.size(); ++block) {
      GW_INVARIANT(!Promises(given.commit, block) ||
                   given.gradients[block].revision <= RevisionOf(given.commit, block));
    }
  }
  return absl::OkStatus();
}

}  // namespace gradwire::pserver
