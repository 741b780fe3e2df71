#include "trainer/client/step_exchange.h"

#include <algorithm>
#include <numeric>

#include "common/job/commit.h"
#include "common/rows/encoding.h"
#include "trainer/client/error_feedback.h"

namespace gradwire {
namespace {

// The weights of a larger model do not stay in the cache from one step to the next.
constexpr size_t kCachedModelBytes = 8 << 20;

}  // namespace

StepExchange::StepExchange(const StoreContents& contents)
    : plan_(contents.plan),
      feedback_(contents.feedback.get()),
      tensors_(contents.tensors.size()),
      partitions_(plan_.pservers_size()),
      landed_(plan_.trainer().blocks_size()),
      norms_(landed_.size() + size_t{kBuckets} * plan_.trainer().tables_size()),
      missing_(landed_.size() + partitions_.size()) {
  for (const v1::Block& block : plan_.trainer().blocks()) {
    Tensor& tensor = tensors_[block.tensor()];
    if (block.offset() == 0) tensor = {contents.tensors[block.tensor()], block.id()};
    tensor.end_block = block.id() + 1;
    model_bytes_ += block.size() * sizeof(float);
  }
}

void StepExchange::Begin(uint64_t version, const OwnShares& shares, bool present) {
  for (uint32_t i = 0; i < shares.slices.size(); ++i)
    contributions_.push_back({shares.first + i, std::vector<Gradient>(tensors_.size())});
  first_step_ = step_ = version;
  if (!present) return;
  std::fill(partitions_.begin(), partitions_.end(), PartitionState{.has_totals = true});
  landed_.assign(landed_.size(), true);
  missing_ = 0;
}

void StepExchange::OpenStepIfComplete() {
  if (!complete()) return;
  if (step_ > first_step_ && !plan_.pservers(0).relaxed())
    uncounted_ = step_ - std::min(step_, totals_.complete_steps());
  ++step_;
  for (Contribution& given : contributions_) {
    given.gradients.assign(tensors_.size(), {});
    given.unsent.assign(partitions_.size(), {});
    given.unsettled = tensors_.size();
    given.commit.reset();
    given.rows.reset();
  }
  std::fill(partitions_.begin(), partitions_.end(), PartitionState());
  std::fill(landed_.begin(), landed_.end(), false);
  arrivals_.clear();
  updated_rows_.clear();
  totals_.Clear();
  totals_.set_complete_steps(UINT64_MAX);
  global_norm_.reset();
  missing_ = landed_.size() + partitions_.size();
}

StepExchange::Message& StepExchange::Add(uint32_t partition, Messages& messages,
                                         uint32_t share) const {
  messages.push_back({partition});
  messages.back().header.set_step(step_);
  messages.back().header.set_share(share);
  return messages.back();
}

bool StepExchange::MayGive(const Contribution& given, uint32_t id) const {
  return !given.gradients[BlockOf(id).tensor()].absent &&
         (!given.commit || Covers(*given.commit, id));
}

StepExchange::Messages StepExchange::Push(uint32_t share, uint32_t index, const float* values,
                                          size_t ready) {
  OpenStepIfComplete();
  Contribution& given = contributions_[share];
  const Tensor& tensor = tensors_[index];
  Gradient& gradient = given.gradients[index];
  GW_CHECK(step_ > first_step_ && !(given.commit && (gradient.absent || gradient.whole)));
  if (gradient.whole) {
    ++given.unsettled;
    gradient = {.revision = gradient.revision + 1};
    for (Unsent& unsent : given.unsent)
      std::erase_if(unsent.blocks, [&](uint32_t id) { return BlockOf(id).tensor() == index; });
  }
  gradient.values = values;
  uint32_t& id = gradient.pushed_end = std::max(gradient.pushed_end, tensor.first_block);
  for (; id < tensor.end_block && BlockOf(id).offset() + BlockOf(id).size() <= ready; ++id) {
    if (!MayGive(given, id)) continue;
    Unsent& unsent = given.unsent[BlockOf(id).pserver()];
    unsent.blocks.push_back(id);
    unsent.bytes += BlockOf(id).size() * sizeof(float);
  }
  gradient.whole = values != nullptr && id == tensor.end_block;
  given.unsettled -= gradient.whole;
  Messages messages;
  FlushPushes(given, messages);
  return messages;
}

StepExchange::Messages StepExchange::PushRows(uint32_t share, std::vector<Rows> gradients) {
  OpenStepIfComplete();
  Contribution& given = contributions_[share];
  GW_CHECK(!given.rows);
  given.rows = std::move(gradients);
  Messages messages;
  for (size_t i = 0; i < partitions_.size(); ++i) AddRowPush(given, i, messages);
  return messages;
}

void StepExchange::AddRowPush(const Contribution& given, uint32_t partition,
                              Messages& messages) const {
  if (!given.rows) return;
  Message& message = Add(partition, messages, given.number);
  RowRuns& runs = *message.header.mutable_push_rows()->mutable_rows();
  for (const Rows& rows : *given.rows) {
    AppendRows(rows, RunsOf(plan_.pservers(partition), rows.table, rows.ids),
               plan_.trainer().tables(rows.table), RowContents::kGradients, runs, message.payload);
  }
}

StepExchange::Messages StepExchange::Commit(std::vector<wire::Commit> commits) {
  OpenStepIfComplete();
  GW_CHECK(step_ > first_step_ && !has_committed() && commits.size() == contributions_.size());
  Messages messages;
  bool all_pushes_count = true;
  for (size_t share = 0; share < commits.size(); ++share) {
    Contribution& given = contributions_[share];
    wire::Commit& commit = given.commit.emplace(std::move(commits[share]));
    const auto leave_out = [&given](Gradient& gradient) {
      if (!std::exchange(gradient.absent, true) && !gradient.whole) --given.unsettled;
    };
    for (const uint32_t index : commit.absent()) leave_out(given.gradients[index]);
    std::vector<bool> is_covered(tensors_.size(), !commit.has_exchange());
    for (const uint32_t id : commit.exchange().blocks()) is_covered[BlockOf(id).tensor()] = true;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      Gradient& gradient = given.gradients[i];
      if (!Works(commit) || !is_covered[i]) leave_out(gradient);
      if (gradient.revision != 0) (*commit.mutable_revisions())[i] = gradient.revision;
      all_pushes_count &=
          gradient.revision == 0 && !(gradient.absent && gradient.values != nullptr);
    }
    for (size_t i = 0; i < partitions_.size(); ++i) AddCommit(given, i, messages);
  }
  // A pserver updates nothing until it has the commit, so that goes first. But a push that does not
  // count must have left before the step can end, since its memory may be freed then.
  for (Message& message : messages) message.turn = all_pushes_count ? kFirstTurn : 0;
  for (Contribution& given : contributions_) FlushPushes(given, messages);
  return messages;
}

void StepExchange::AddCommit(const Contribution& given, uint32_t partition,
                             Messages& messages) const {
  if (!given.commit) return;
  wire::Commit& commit = *Add(partition, messages, given.number).header.mutable_commit() =
      *given.commit;
  if (partition == 0) return;
  commit.clear_note();
  if (commit.has_exchange()) commit.mutable_exchange()->clear_reports();
}

void StepExchange::FlushPushes(Contribution& given, Messages& messages) {
  for (size_t i = 0; i < partitions_.size(); ++i) {
    Unsent& unsent = given.unsent[i];
    if (unsent.bytes < kFlushBytes && given.unsettled > 0) continue;
    AddPushes(given, i, unsent.blocks, messages);
    unsent.blocks.clear();
    unsent.bytes = 0;
  }
}

void StepExchange::AddPushes(const Contribution& given, uint32_t partition,
                             const std::vector<uint32_t>& ids, Messages& messages) const {
  Message* message = nullptr;
  for (const uint32_t id : ids) {
    const Gradient& gradient = given.gradients[BlockOf(id).tensor()];
    if (id >= gradient.pushed_end || !MayGive(given, id)) continue;
    const float* const first = gradient.values + BlockOf(id).offset();
    Payload::Chunk values = CodecOf(id).carries_errors() ? feedback_->Encode(BlockOf(id), first)
                                                         : CodecOf(id).Encode(first);
    if (message == nullptr ||
        std::max(message->payload.size(), values.bytes.size()) >= kMessageTargetBytes) {
      message = &Add(partition, messages, given.number);
    }
    message->header.mutable_push()->add_blocks(id);
    message->header.mutable_push()->add_revisions(gradient.revision);
    message->payload.Append(std::move(values));
    message->turn = TurnWith(message->turn, plan_.pservers(partition), BlockOf(id));
  }
}

absl::Status StepExchange::CheckExpected(uint32_t partition, uint32_t id) const {
  if (id >= landed_.size() || BlockOf(id).pserver() != partition) {
    return Invalid("block ", id, " is not its own");
  }
  const auto has_given = [&](const Contribution& given) {
    return given.commit &&
           (!MayGive(given, id) || id < given.gradients[BlockOf(id).tensor()].pushed_end);
  };
  if (step_ == first_step_ || std::ranges::all_of(contributions_, has_given))
    return absl::OkStatus();
  return Invalid("block ", id, " came before its gradient was sent");
}

absl::Status StepExchange::CheckValues(uint32_t partition, uint64_t step,
                                       const wire::Values& values, size_t payload_bytes) const {
  if (step > step_ || (step > first_step_ && !has_committed()))
    return Invalid("values of step ", step, " came early");
  size_t bytes = 0;
  for (const uint32_t id : values.unchanged()) GW_RETURN_IF_ERROR(CheckExpected(partition, id));
  for (const uint32_t id : values.blocks()) {
    GW_RETURN_IF_ERROR(CheckExpected(partition, id));
    if (values.changes() && (step == first_step_ || !CodecOf(id).carries_errors()))
      return Invalid("block ", id, " cannot come as a change");
    bytes += CodecOf(id, values).bytes();
  }
  if (!values.rows().empty() && !values.blocks().empty()) return Invalid("it has rows and blocks");
  if (values.rows().empty() && bytes != payload_bytes)
    return Invalid("its blocks take ", bytes, " bytes, but its payload has ", payload_bytes);
  for (const std::string& note : values.totals().notes()) GW_RETURN_IF_ERROR(CheckNote(note));
  return absl::OkStatus();
}

std::optional<Destination> StepExchange::PlaceValues(uint32_t partition, uint64_t step,
                                                     const wire::Values& values,
                                                     size_t bytes) const {
  if (step != step_ || !values.rows().empty() || !CheckValues(partition, step, values, bytes).ok())
    return std::nullopt;
  Destination destination{.bypass_cache = model_bytes_ > kCachedModelBytes};
  for (const uint32_t id : values.blocks()) {
    if (landed_[id] || !CodecOf(id).is_exact()) return std::nullopt;
    const v1::Block& block = BlockOf(id);
    float* const place = tensors_[block.tensor()].values + block.offset();
    destination.pieces.emplace_back(reinterpret_cast<char*>(place), CodecOf(id).bytes());
  }
  return destination;
}

absl::Status StepExchange::ReceiveValues(uint32_t partition, uint64_t step,
                                         const wire::Values& values, const Payload& payload) {
  if (step < step_) return absl::OkStatus();
  GW_RETURN_IF_ERROR(CheckValues(partition, step, values, payload.size()));

  PayloadReader reader(payload);
  for (const uint32_t id : values.blocks()) {
    const v1::Block& block = BlockOf(id);
    if (landed_[id]) {
      reader.Skip(CodecOf(id, values).bytes());
      continue;
    }
    float* const weights = tensors_[block.tensor()].values + block.offset();
    CodecOf(id).carries_errors() ? feedback_->Receive(block, values.changes(), reader, weights)
                                 : CodecOf(id).Decode(reader, weights);
    landed_[id] = true;
    arrivals_.push_back(&block);
    --missing_;
  }
  for (const uint32_t id : values.unchanged()) {
    missing_ -= !landed_[id];
    landed_[id] = true;
  }
  if (values.has_totals() && !std::exchange(partitions_[partition].has_totals, true)) {
    if (!values.rows().empty()) {
      GW_ASSIGN_OR_RETURN(
          std::vector<OwnedRows> rows,
          ParseRows(values.rows(), payload, plan_.pservers(partition), RowContents::kGradients));
      std::ranges::move(rows, std::back_inserter(updated_rows_));
    }
    TakeTotals(partition, values.totals());
    --missing_;
  }
  return absl::OkStatus();
}

// Partition 0's totals count, except that it may be ahead of the others, and has no norm if it is
// empty.
void StepExchange::TakeTotals(uint32_t partition, const wire::StepTotals& totals) {
  const wire::StepTotals other = partition == 0 ? std::exchange(totals_, totals) : totals;
  totals_.set_complete_steps(std::min(totals_.complete_steps(), other.complete_steps()));
  if (other.has_gradient_norm()) totals_.set_gradient_norm(other.gradient_norm());
}

absl::StatusOr<StepExchange::Messages> StepExchange::ReceiveNorms(uint32_t partition, uint64_t step,
                                                                  const wire::BlockNorms& norms) {
  const auto& blocks = plan_.pservers(partition).blocks();
  if (step > step_) return Invalid("norms of step ", step, " came early");
  std::vector<size_t> places;
  for (const v1::Block& block : blocks) places.push_back(block.id());
  const int tables = plan_.trainer().tables_size();
  for (int table = 0; table < tables; ++table) {
    for (const uint32_t bucket : BucketsOf(plan_.pservers(partition), table)) {
      places.push_back(landed_.size() + size_t{kBuckets} * table + bucket);
    }
  }
  if (size_t(norms.sums_size()) != places.size())
    return Invalid("it sent ", norms.sums_size(), " norms");
  Messages messages;
  if (step < step_ || std::exchange(partitions_[partition].has_norms, true)) return messages;
  for (size_t i = 0; i < places.size(); ++i) norms_[places[i]] = norms.sums(i);
  for (size_t i = 0; i < partitions_.size(); ++i) {
    if (!partitions_[i].has_norms && (tables > 0 || !plan_.pservers(i).blocks().empty()))
      return messages;
  }
  global_norm_ = std::accumulate(norms_.begin(), norms_.end(), 0.0);
  for (size_t i = 0; i < partitions_.size(); ++i) AddGlobalNorm(i, messages);
  return messages;
}

void StepExchange::AddGlobalNorm(uint32_t partition, Messages& messages) const {
  if (!global_norm_) return;
  Add(partition, messages).header.mutable_global_norm()->set_sum(*global_norm_);
}

StepExchange::Messages StepExchange::CatchUp(uint32_t partition, bool everything) {
  Messages messages;
  wire::Pull& pull = *Add(partition, messages).header.mutable_pull();
  std::vector<uint32_t> pushes;
  for (const v1::Block& block : plan_.pservers(partition).blocks()) {
    if (!landed_[block.id()]) pull.add_blocks(block.id());
    if (!landed_[block.id()] || everything) pushes.push_back(block.id());
  }
  const bool unfinished = everything || !partitions_[partition].has_totals;
  for (const Contribution& given : contributions_) {
    AddCommit(given, partition, messages);
    AddPushes(given, partition, pushes, messages);
    if (unfinished) AddRowPush(given, partition, messages);
  }
  if (unfinished) AddGlobalNorm(partition, messages);
  // The pserver may have these gradients already, and then the step can end, and the trainer
  // overwrite them, while they are still being sent.
  for (Message& message : messages) message.payload = message.payload.Copy();
  return messages;
}

}  // namespace gradwire
