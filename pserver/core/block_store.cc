#include "pserver/core/block_store.h"

#include <algorithm>

#include "common/base/fingerprint.h"
#include "common/optimizer/hyperparameters.h"
#include "common/plan/codec.h"
#include "common/plan/limits.h"

namespace gradwire::pserver {

static_assert(kPlanes == 1 + kMaxSlots);

absl::StatusOr<std::vector<size_t>> BlockStore::Locate(const Ids& ids,
                                                       const Payload* payload) const {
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
    bytes += BlockCodec(program_, *found).bytes();
  }
  if (payload != nullptr && payload->size() != bytes) {
    return Invalid("its blocks take ", bytes, " bytes, but its payload has ", payload->size());
  }
  return indices;
}

absl::StatusOr<Floats> BlockStore::Receive(size_t index, PayloadReader& reader) {
  const v1::Block& block = program_.blocks(index);
  GW_ASSIGN_OR_RETURN(Floats values, pool_.Take(block.size()));
  BlockCodec(program_, block).Decode(reader, values.get());
  return values;
}

bool BlockStore::HasAllWeights() const {
  return std::all_of(blocks_.begin(), blocks_.end(),
                     [](const Block& b) { return b.weights != nullptr; });
}

void BlockStore::ForgetBefore(uint64_t step) {
  for (Block& block : blocks_) {
    if (block.step < step) block.previous = nullptr;
  }
}

void BlockStore::BeginUpdate(Task::Item& item, const v1::Hyperparameters& hyperparameters,
                             double sum_of_squares) {
  Block& block = blocks_[item.index];
  const uint32_t group = program_.tensors(program_.blocks(item.index).tensor()).group();
  item.rule = RuleFor(hyperparameters, group, block.updates + 1, sum_of_squares);
  item.weights = block.weights;
  item.slots = block.slots;
  // In a relaxed job they may be read while the task runs.
  item.copies_slots = std::exchange(block.lent, false) || program_.relaxed();
  block.overwritten = false;
}

void BlockStore::EndUpdate(Task::Item& item, std::optional<uint64_t> step) {
  Block& block = blocks_[item.index];
  const bool optimized = item.weights != nullptr;
  if (!item.new_weights || (optimized && block.overwritten)) return;
  if (step) {
    block.previous = block.weights;
    block.step = *step;
  }
  block.weights = std::move(item.new_weights);
  ++block.changes;
  if (!optimized) return;
  block.slots = std::move(item.slots);
  ++block.updates;
}

Payload::Chunk BlockStore::Weights(size_t index, uint64_t step) const {
  const Block& block = blocks_[index];
  const Floats& values = block.step > step && block.previous ? block.previous : block.weights;
  return BlockCodec(program_, program_.blocks(index)).Encode(values.get(), values);
}

Payload::Chunk BlockStore::ChunkOf(size_t index, const Floats& values) const {
  return {AsBytes(absl::MakeSpan(values.get(), program_.blocks(index).size())), values};
}

absl::StatusOr<Payload> BlockStore::ReadPage(v1::TensorPage& page) {
  GW_ASSIGN_OR_RETURN(const size_t index, LocatePage(program_.blocks(), page, nullptr));
  Block& block = blocks_[index];
  const Floats& values = page.plane() == 0 ? block.weights : block.slots[page.plane() - 1];
  block.lent |= page.plane() > 0;
  page.set_updates(block.updates);
  page.set_zeros(values == nullptr);
  Payload payload;
  if (values) payload.Append(ChunkOf(index, values));
  return payload;
}

absl::Status BlockStore::WritePage(const v1::TensorPage& page, const Payload& payload) {
  GW_ASSIGN_OR_RETURN(const size_t index, LocatePage(program_.blocks(), page, &payload));
  Block& block = blocks_[index];
  Floats& plane = page.plane() == 0 ? block.weights : block.slots[page.plane() - 1];
  const v1::Block& whole = program_.blocks(index);
  const bool partial = page.size() < whole.size();
  Floats values;
  if (!page.zeros() || (partial && plane)) {
    GW_ASSIGN_OR_RETURN(values, pool_.Take(whole.size()));
    if (partial && plane) std::copy_n(plane.get(), whole.size(), values.get());
    if (partial && !plane) std::fill_n(values.get(), whole.size(), 0.0f);
    float* first = values.get() + (page.offset() - whole.offset());
    if (page.zeros()) std::fill_n(first, page.size(), 0.0f);
    PayloadReader(payload).CopyTo(first, payload.size());
  }
  plane = std::move(values);
  if (page.has_updates()) block.updates = page.updates();
  block.changes += page.plane() == 0;
  block.overwritten = true;
  return absl::OkStatus();
}

std::vector<Page> BlockStore::Snapshot() {
  std::vector<Page> pages;
  for (const v1::Block& block : program_.blocks()) {
    for (uint32_t plane = 0; plane < kPlanes; ++plane) {
      Page& page = pages.emplace_back(Page{PageOf(block, plane)});
      page.payload = *ReadPage(*page.header.mutable_tensor());
    }
  }
  return pages;
}

}  // namespace gradwire::pserver
