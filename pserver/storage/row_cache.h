#pragma once

#include <array>
#include <deque>
#include <optional>

#include "common/tensor/host_memory.h"
#include "pserver/storage/row_file.h"

namespace gradwire {

// Rows of one size, each of which is in memory, in a RowFile, or in both. A row is known by its
// handle: a word in its record, which never moves, and which this class keeps up to date.
//
// The rows in memory form two queues, as in the policy S3-FIFO. Most ids of a log are rare, so a
// row begins in the short queue, on probation, and leaves memory from there unless it is used
// again. The main queue has the rows that were, and those that are back soon after their eviction.
// It sends a row from its front to its back again once for each use, up to three times.
//
// It is for one thread at a time, and a pointer to a row's contents is valid until the next Evict.
class RowCache {
 public:
  enum Queue { kProbation, kMain };

  // The disk's work after an eviction. Any thread may run it.
  struct Spill {
    absl::Status Run();

    RowFile::Batch batch;
    // The rows of nearly empty segments, which move with the next batch, and their slots.
    DiskReads movers;
    std::vector<uint32_t> mover_slots;
  };

  // A row's contents have `size` floats. Memory and disk are taken about `block_bytes` at a time.
  // `clock` is shared by the caches of one budget, and must outlive them.
  RowCache(std::shared_ptr<const ScratchFile> file, size_t size, size_t block_bytes,
           uint64_t& clock);

  // Gives a handle a new row in memory, whose contents are undefined.
  absl::StatusOr<RowHeader*> Add(float* handle, uint32_t order, Queue queue = kProbation);
  void Remove(const float* handle);

  // The row in memory, or null.
  RowHeader* Find(const float* handle) const;
  // The slot where the disk has the row as it is now, if any.
  std::optional<uint32_t> SlotOf(const float* handle) const;
  // Sets a handle that only stands for a slot, and is never removed.
  static void Refer(float* handle, uint32_t slot);
  // Call it before a row in memory changes.
  void MarkChanged(RowHeader& row);
  // Takes a row that has been read from a slot into memory, unless it has moved on since.
  absl::Status Restore(uint32_t slot, const RowHeader& row, bool ahead);

  // Frees about `bytes` of memory, or less if the rows at the queue's front are in use. Give the
  // result to Spilled once it has run, before the next call.
  absl::StatusOr<std::shared_ptr<Spill>> Evict(Queue queue, size_t bytes);
  void Spilled(std::shared_ptr<Spill> spill);

  const RowFile& file() const { return file_; }
  size_t row_bytes() const { return row_bytes_; }
  uint64_t bytes(Queue queue) const { return queues_[queue].size() * (row_bytes_ << block_bits_); }
  // When the block at the front of a queue was begun, by the clock.
  uint64_t oldest(Queue queue) const {
    return queues_[queue].empty() ? UINT64_MAX : blocks_[queues_[queue].front()].begun;
  }
  uint64_t RowsInMemory(uint32_t table) const;

 private:
  struct Block {
    Floats memory;
    uint32_t rows = 0;
    uint64_t begun = 0;
  };

  RowHeader* RowAt(uint32_t place) const;
  // Adds the rows that the last spill has read, and that still have to move.
  void AddMovers(std::vector<const RowHeader*>& rows);

  const size_t row_bytes_;
  const int block_bits_;
  uint64_t& clock_;
  RowFile file_;
  // The numbers of each queue's blocks, from the oldest to the one that is being filled, and of
  // those that have no memory.
  std::vector<Block> blocks_;
  std::array<std::deque<uint32_t>, 2> queues_;
  std::vector<uint32_t> unused_;
  // The memory of blocks that were evicted last. malloc would not use it again for aligned blocks.
  std::vector<Floats> spare_;
  std::shared_ptr<Spill> last_spill_;
  // By table.
  std::vector<uint64_t> rows_in_memory_;
};

}  // namespace gradwire
