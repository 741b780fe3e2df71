#include "trainer/client/exchange.h"

#include <algorithm>
#include <numeric>

#include "common/plan/limits.h"
#include "common/rows/encoding.h"

namespace gradwire {
namespace {

// Less than this waits for further gradients, unless no more are to come.
constexpr size_t kFlushBytes = 64 << 10;

}  // namespace

Exchange::Exchange(v1::Plan plan, const std::vector<float*>& tensors)
    : plan_(std::move(plan)),
      tensors_(tensors.size()),
      shards_(plan_.pservers_size()),
      landed_(plan_.trainer().blocks_size()),
      norms_(landed_.size() + size_t{kBuckets} * plan_.trainer().tables_size()),
      missing_(landed_.size() + shards_.size()) {
  for (const v1::Block& block : plan_.trainer().blocks()) {
    Tensor& tensor = tensors_[block.tensor()];
    if (block.offset() == 0) tensor = {tensors[block.tensor()], block.id()};
    tensor.end_block = block.id() + 1;
  }
}

void Exchange::Begin(uint64_t version, bool present) {
  first_step_ = step_ = version;
  // Otherwise this trainer would start with other values than the rest.
  if (!present || plan_.pservers(0).compression() != v1::COMPRESSION_NONE) return;
  std::fill(shards_.begin(), shards_.end(), Shard{.has_totals = true});
  landed_.assign(landed_.size(), true);
  missing_ = 0;
}

void Exchange::OpenStepIfComplete() {
  if (!complete()) return;
  ++step_;
  for (Tensor& tensor : tensors_) tensor = {tensor.values, tensor.first_block, tensor.end_block};
  std::fill(shards_.begin(), shards_.end(), Shard());
  std::fill(landed_.begin(), landed_.end(), false);
  arrivals_.clear();
  commit_.reset();
  row_gradients_.reset();
  totals_.Clear();
  totals_.set_complete_steps(UINT64_MAX);
  global_norm_.reset();
  unsettled_ = tensors_.size();
  missing_ = landed_.size() + shards_.size();
}

Exchange::Message& Exchange::Add(uint32_t pserver, Messages& messages) const {
  messages.push_back({pserver});
  messages.back().header.set_step(step_);
  return messages.back();
}

Exchange::Messages Exchange::Push(uint32_t index, const float* gradient, size_t ready) {
  OpenStepIfComplete();
  Tensor& tensor = tensors_[index];
  GW_CHECK(step_ > first_step_ && !(commit_ && (tensor.absent || tensor.whole())));
  if (tensor.whole()) {
    ++unsettled_;
    ++tensor.revision;
    tensor.pushed = 0;
    for (Shard& shard : shards_) {
      std::erase_if(shard.unsent, [&](uint32_t id) { return BlockOf(id).tensor() == index; });
    }
  }
  tensor.gradient = gradient;
  for (uint32_t id = tensor.first_block + tensor.pushed; id < tensor.end_block;
       ++id, ++tensor.pushed) {
    if (BlockOf(id).offset() + BlockOf(id).size() > ready) break;
    Shard& shard = shards_[BlockOf(id).pserver()];
    shard.unsent.push_back(id);
    shard.unsent_bytes += BlockOf(id).size() * sizeof(float);
  }
  unsettled_ -= tensor.whole();
  Messages messages;
  FlushPushes(messages);
  return messages;
}

Exchange::Messages Exchange::PushRows(std::vector<Rows> gradients) {
  OpenStepIfComplete();
  GW_CHECK(!row_gradients_);
  row_gradients_ = std::move(gradients);
  Messages messages;
  for (size_t i = 0; i < shards_.size(); ++i) AddRowPush(i, messages);
  return messages;
}

void Exchange::AddRowPush(uint32_t pserver, Messages& messages) const {
  if (!row_gradients_) return;
  Message& message = Add(pserver, messages);
  RowRuns& runs = *message.header.mutable_push_rows()->mutable_rows();
  for (const Rows& rows : *row_gradients_) {
    AppendRows(rows, PlaceOf(pserver).Run(rows.table, rows.ids), plan_.trainer().tables(rows.table),
               RowContents::kGradients, runs, message.payload);
  }
}

Exchange::Messages Exchange::Commit(v1::Commit commit) {
  OpenStepIfComplete();
  GW_CHECK(step_ > first_step_ && !commit_);
  const bool rests = commit.has_refresh() || commit.activity() != v1::ACTIVITY_WORKING;
  for (size_t i = 0; rests && i < tensors_.size(); ++i) commit.add_absent(i);
  for (const uint32_t index : commit.absent()) {
    Tensor& tensor = tensors_[index];
    if (!std::exchange(tensor.absent, true) && !tensor.whole()) --unsettled_;
  }
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (tensors_[i].revision != 0) (*commit.mutable_revisions())[i] = tensors_[i].revision;
  }
  commit_ = std::move(commit);
  Messages messages;
  for (size_t i = 0; i < shards_.size(); ++i) *Add(i, messages).header.mutable_commit() = *commit_;
  FlushPushes(messages);
  return messages;
}

void Exchange::FlushPushes(Messages& messages) {
  for (size_t i = 0; i < shards_.size(); ++i) {
    Shard& shard = shards_[i];
    if (shard.unsent_bytes < kFlushBytes && unsettled_ > 0) continue;
    AddPushes(i, shard.unsent, messages);
    shard.unsent.clear();
    shard.unsent_bytes = 0;
  }
}

void Exchange::AddPushes(uint32_t pserver, const std::vector<uint32_t>& ids,
                         Messages& messages) const {
  Message* message = nullptr;
  for (const uint32_t id : ids) {
    const Tensor& tensor = tensors_[BlockOf(id).tensor()];
    if (!tensor.HasPushed(id) || tensor.absent) continue;
    if (message == nullptr || message->payload.size() >= kMessageTargetBytes) {
      message = &Add(pserver, messages);
    }
    message->header.mutable_push()->add_blocks(id);
    message->header.mutable_push()->add_revisions(tensor.revision);
    message->payload.Append(CodecOf(id).Encode(tensor.gradient + BlockOf(id).offset()));
    message->turn = TurnWith(message->turn, plan_.pservers(pserver), BlockOf(id));
  }
}

absl::Status Exchange::CheckExpected(uint32_t pserver, uint32_t id) const {
  if (id >= landed_.size() || BlockOf(id).pserver() != pserver) {
    return Invalid("block ", id, " is not its own");
  }
  const Tensor& tensor = tensors_[BlockOf(id).tensor()];
  if (step_ == first_step_ || (commit_ && (tensor.absent || tensor.HasPushed(id))))
    return absl::OkStatus();
  return Invalid("block ", id, " came before its gradient was sent");
}

absl::Status Exchange::ReceiveValues(uint32_t pserver, uint64_t step, const v1::Values& values,
                                     const Payload& payload) {
  if (step < step_) return absl::OkStatus();
  if (step > step_ || (step > first_step_ && !commit_))
    return Invalid("values of step ", step, " came early");
  size_t bytes = 0;
  for (const uint32_t id : values.unchanged()) GW_RETURN_IF_ERROR(CheckExpected(pserver, id));
  for (const uint32_t id : values.blocks()) {
    GW_RETURN_IF_ERROR(CheckExpected(pserver, id));
    bytes += CodecOf(id).bytes();
  }
  if (bytes != payload.size()) {
    return Invalid("its blocks take ", bytes, " bytes, but its payload has ", payload.size());
  }

  PayloadReader reader(payload);
  for (const uint32_t id : values.blocks()) {
    const v1::Block& block = BlockOf(id);
    if (landed_[id]) {
      reader.Skip(CodecOf(id).bytes());
      continue;
    }
    CodecOf(id).Decode(reader, tensors_[block.tensor()].values + block.offset());
    landed_[id] = true;
    arrivals_.push_back(&block);
    --missing_;
  }
  for (const uint32_t id : values.unchanged()) {
    missing_ -= !landed_[id];
    landed_[id] = true;
  }
  if (values.has_totals() && !std::exchange(shards_[pserver].has_totals, true)) {
    const uint64_t complete = std::min(totals_.complete_steps(), values.totals().complete_steps());
    if (pserver == 0) totals_ = values.totals();
    totals_.set_complete_steps(complete);
    --missing_;
  }
  return absl::OkStatus();
}

absl::StatusOr<Exchange::Messages> Exchange::ReceiveNorms(uint32_t pserver, uint64_t step,
                                                          const v1::BlockNorms& norms) {
  const auto& blocks = plan_.pservers(pserver).blocks();
  if (step > step_) return Invalid("norms of step ", step, " came early");
  std::vector<size_t> places;
  for (const v1::Block& block : blocks) places.push_back(block.id());
  const int tables = plan_.trainer().tables_size();
  for (int table = 0; table < tables; ++table) {
    const Range buckets = PlaceOf(pserver).Buckets(table);
    for (size_t bucket = buckets.begin; bucket < buckets.end; ++bucket) {
      places.push_back(landed_.size() + size_t{kBuckets} * table + bucket);
    }
  }
  if (size_t(norms.sums_size()) != places.size())
    return Invalid("it sent ", norms.sums_size(), " norms");
  Messages messages;
  if (step < step_ || std::exchange(shards_[pserver].has_norms, true)) return messages;
  for (size_t i = 0; i < places.size(); ++i) norms_[places[i]] = norms.sums(i);
  for (size_t i = 0; i < shards_.size(); ++i) {
    if (!shards_[i].has_norms && (tables > 0 || !plan_.pservers(i).blocks().empty()))
      return messages;
  }
  global_norm_ = std::accumulate(norms_.begin(), norms_.end(), 0.0);
  for (size_t i = 0; i < shards_.size(); ++i) AddGlobalNorm(i, messages);
  return messages;
}

void Exchange::AddGlobalNorm(uint32_t pserver, Messages& messages) const {
  if (!global_norm_) return;
  Add(pserver, messages).header.mutable_global_norm()->set_sum(*global_norm_);
}

Exchange::Messages Exchange::CatchUp(uint32_t pserver, bool everything) {
  Messages messages;
  v1::Pull& pull = *Add(pserver, messages).header.mutable_pull();
  std::vector<uint32_t> pushes;
  for (const v1::Block& block : plan_.pservers(pserver).blocks()) {
    if (!landed_[block.id()]) pull.add_blocks(block.id());
    if (!landed_[block.id()] || everything) pushes.push_back(block.id());
  }
  if (commit_) *Add(pserver, messages).header.mutable_commit() = *commit_;
  AddPushes(pserver, pushes, messages);
  if (everything || !shards_[pserver].has_totals) {
    AddRowPush(pserver, messages);
    AddGlobalNorm(pserver, messages);
  }
  // The pserver may have these gradients already, and then the step can end, and the trainer
  // overwrite them, while they are still being sent.
  for (Message& message : messages) message.payload = message.payload.Copy();
  return messages;
}

}  // namespace gradwire
