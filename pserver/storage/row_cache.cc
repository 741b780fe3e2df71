#include "pserver/storage/row_cache.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "common/plan/limits.h"
#include "pserver/storage/sort.h"

namespace gradwire {
namespace {

// A handle holds a slot of the file, or this bit and a place in memory.
constexpr uint32_t kInMemory = RowFile::kSlots;
constexpr uint32_t kNoSlot = UINT32_MAX;

uint32_t Get(const float* handle) {
  uint32_t word = 0;
  std::memcpy(&word, handle, sizeof word);
  return word;
}

void Set(float* handle, uint32_t word) { std::memcpy(handle, &word, sizeof word); }

uint32_t TableOf(const RowHeader& row) { return row.order / kBuckets; }

std::vector<const RowHeader*> InOrder(const std::vector<const RowHeader*>& rows) {
  RawVector<uint64_t> keys(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) keys[i] = uint64_t{rows[i]->order} << 32 | i;
  Sort(absl::MakeSpan(keys));
  std::vector<const RowHeader*> sorted(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) sorted[i] = rows[uint32_t(keys[i])];
  return sorted;
}

}  // namespace

absl::Status RowCache::Spill::Run() {
  if (!batch.extents.empty()) GW_RETURN_IF_ERROR(batch.file->Write(batch.extents));
  return movers.Read();
}

RowCache::RowCache(std::shared_ptr<const ScratchFile> file, size_t size, size_t block_bytes,
                   uint64_t& clock)
    : row_bytes_(sizeof(RowHeader) + size * sizeof(float)),
      block_bits_(std::bit_width(std::max<size_t>(1, block_bytes / row_bytes_)) - 1),
      clock_(clock),
      file_(std::move(file), row_bytes_, block_bits_) {}

RowHeader* RowCache::RowAt(uint32_t place) const {
  char* const block = reinterpret_cast<char*>(blocks_[place >> block_bits_].memory.get());
  return reinterpret_cast<RowHeader*>(block + (place & ((1u << block_bits_) - 1)) * row_bytes_);
}

absl::StatusOr<RowHeader*> RowCache::Add(float* handle, uint32_t order, Queue queue) {
  std::deque<uint32_t>& own = queues_[queue];
  if (own.empty() || blocks_[own.back()].rows >> block_bits_ != 0) {
    if (spare_.empty()) {
      GW_ASSIGN_OR_RETURN(Floats memory, AllocateHost((row_bytes_ << block_bits_) / sizeof(float)));
      spare_.push_back(std::move(memory));
    }
    if (unused_.empty()) {
      if (blocks_.size() << block_bits_ >= kInMemory)
        return Exhausted("a pserver has 2^31 rows of one size in memory at most");
      unused_.push_back(blocks_.size());
      blocks_.emplace_back();
    }
    own.push_back(unused_.back());
    unused_.pop_back();
    blocks_[own.back()] = {std::move(spare_.back()), 0, ++clock_};
    spare_.pop_back();
  }
  const uint32_t place = own.back() << block_bits_ | blocks_[own.back()].rows++;
  Set(handle, kInMemory | place);
  RowHeader* const row = RowAt(place);
  *row = {.handle = handle, .order = order, .link = kNoSlot};
  if (TableOf(*row) >= rows_in_memory_.size()) rows_in_memory_.resize(TableOf(*row) + 1);
  ++rows_in_memory_[TableOf(*row)];
  return row;
}

void RowCache::Remove(const float* handle) {
  if (const std::optional<uint32_t> slot = SlotOf(handle)) file_.Release(*slot);
  if (RowHeader* const row = Find(handle)) {
    row->handle = nullptr;
    --rows_in_memory_[TableOf(*row)];
  }
}

RowHeader* RowCache::Find(const float* handle) const {
  const uint32_t word = Get(handle);
  return word & kInMemory ? RowAt(word & ~kInMemory) : nullptr;
}

std::optional<uint32_t> RowCache::SlotOf(const float* handle) const {
  const RowHeader* const row = Find(handle);
  const uint32_t slot = row == nullptr ? Get(handle) : row->link;
  return slot == kNoSlot ? std::nullopt : std::optional(slot);
}

void RowCache::Refer(float* handle, uint32_t slot) { Set(handle, slot); }

void RowCache::MarkChanged(RowHeader& row) {
  if (row.link != kNoSlot) file_.Release(row.link);
  row.link = kNoSlot;
}

absl::Status RowCache::Restore(uint32_t slot, const RowHeader& row, bool ahead) {
  if (!file_.InUse(slot) || Get(row.handle) != slot) return absl::OkStatus();
  const bool is_back_soon = file_.BytesWrittenSince(slot) < bytes(kProbation) + bytes(kMain);
  GW_ASSIGN_OR_RETURN(RowHeader* const copy,
                      Add(row.handle, row.order, is_back_soon ? kMain : kProbation));
  std::memcpy(copy->contents(), row.contents(), row_bytes_ - sizeof(RowHeader));
  copy->link = slot;
  copy->ahead = ahead;
  return absl::OkStatus();
}

void RowCache::AddMovers(std::vector<const RowHeader*>& rows) {
  for (size_t i = 0; last_spill_ && i < last_spill_->mover_slots.size(); ++i) {
    if (!file_.InUse(last_spill_->mover_slots[i])) continue;
    const RowHeader& mover = last_spill_->movers[i];
    if (RowHeader* const in_memory = Find(mover.handle)) {
      MarkChanged(*in_memory);
    } else {
      file_.Release(last_spill_->mover_slots[i]);
      rows.push_back(&mover);
    }
  }
}

absl::StatusOr<std::shared_ptr<RowCache::Spill>> RowCache::Evict(Queue queue, size_t bytes) {
  std::deque<uint32_t>& own = queues_[queue];
  // The blocks leave the queue first, so that no row that is spared goes back into one of them.
  std::vector<uint32_t> leaving;
  for (size_t taken = 0; taken < bytes && !own.empty(); taken += row_bytes_ << block_bits_) {
    leaving.push_back(own.front());
    own.pop_front();
  }
  std::vector<const RowHeader*> to_write;
  AddMovers(to_write);
  const size_t movers = to_write.size();
  for (const uint32_t block : leaving) {
    for (uint32_t i = 0; i < blocks_[block].rows; ++i) {
      constexpr uint32_t kAhead = 8;
      const RowHeader& row = *RowAt(block << block_bits_ | i);
      if (i + kAhead < blocks_[block].rows)
        __builtin_prefetch(RowAt(block << block_bits_ | (i + kAhead))->handle, 1);
      if (row.handle == nullptr) continue;
      --rows_in_memory_[TableOf(row)];
      // A row on probation that is still as the disk has it may be waiting for its step's update.
      if (row.uses > 0 || (queue == kProbation && row.link != kNoSlot)) {
        GW_ASSIGN_OR_RETURN(RowHeader* const spared, Add(row.handle, row.order, kMain));
        std::memcpy(spared, &row, row_bytes_);
        spared->uses -= row.uses > 0;
      } else if (row.link != kNoSlot) {
        Set(row.handle, row.link);
      } else {
        to_write.push_back(&row);
      }
    }
  }
  // A checkpoint reads one bucket after another, and so finds runs of rows.
  to_write = InOrder(to_write);
  auto spill = std::make_shared<Spill>();
  GW_ASSIGN_OR_RETURN(spill->batch, file_.Append(to_write));
  for (size_t i = 0; i < to_write.size(); ++i) Set(to_write[i]->handle, spill->batch.slots[i]);
  for (const uint32_t block : leaving) {
    Floats memory = std::exchange(blocks_[block], {}).memory;
    if (spare_.size() < 2 * leaving.size()) spare_.push_back(std::move(memory));
    unused_.push_back(block);
  }
  last_spill_.reset();
  spill->mover_slots = file_.Sweep(to_write.size() - movers);
  spill->movers.Keep(file_.Lease());
  for (const uint32_t slot : spill->mover_slots) spill->movers.Add(file_.PlaceOf(slot));
  return spill;
}

void RowCache::Spilled(std::shared_ptr<Spill> spill) {
  file_.Written(std::exchange(spill->batch, {}));
  last_spill_ = std::move(spill);
}

uint64_t RowCache::RowsInMemory(uint32_t table) const {
  return table < rows_in_memory_.size() ? rows_in_memory_[table] : 0;
}

}  // namespace gradwire
