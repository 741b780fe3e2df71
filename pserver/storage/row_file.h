#pragma once

#include <deque>

#include "pserver/storage/disk_reads.h"

namespace gradwire {

// Rows of one size on disk, each in a numbered slot. The file is a log: rows are written in batches
// to whole segments, and never in place. A segment is used again once all its slots are released
// and no reader can need it. It is for one thread at a time.
class RowFile {
 public:
  // Slots are below this.
  static constexpr uint32_t kSlots = 1u << 31;

  // A batch on its way to the disk. Any thread may write it.
  struct Batch {
    std::shared_ptr<const ScratchFile> file;
    std::shared_ptr<char[]> buffer;
    std::vector<ScratchFile::Extent> extents;
    // The slot of each row.
    std::vector<uint32_t> slots;
  };

  // A row has `row_bytes` with its header, and a segment has 2^`segment_bits` slots.
  RowFile(std::shared_ptr<const ScratchFile> file, size_t row_bytes, int segment_bits);

  // Copies the rows into a batch, from which they are read until it is Written.
  absl::StatusOr<Batch> Append(absl::Span<const RowHeader* const> rows);
  void Written(const Batch& batch);
  void Release(uint32_t slot);
  bool InUse(uint32_t slot) const { return in_use_[slot]; }
  // About how much has been appended since a slot that is in use.
  uint64_t BytesWrittenSince(uint32_t slot) const {
    return uint64_t{serials_ - segments_[slot >> segment_bits_].serial} * segment_bytes_;
  }

  // Until the result is gone, every slot that is in use now keeps its row, even if it is released.
  std::shared_ptr<const void> Lease() const { return lease_; }
  // The slot is in use, or was when a lease that is still held was taken.
  DiskReads::Place PlaceOf(uint32_t slot) const;

  // Looks at the next few segments, in proportion to this many evicted rows. Returns the slots
  // that are in use in those that are at most half full, whose rows should move.
  std::vector<uint32_t> Sweep(size_t rows);

 private:
  struct Segment {
    uint32_t rows = 0;
    // Tells this use of the segment from earlier ones.
    uint32_t serial = 0;
    const char* unwritten = nullptr;
    bool retired = false;
  };
  // The segments that became empty while a lease was the newest.
  struct Retired {
    std::weak_ptr<const void> lease;
    std::vector<uint32_t> segments;
  };

  size_t slots_per_segment() const { return size_t{1} << segment_bits_; }
  absl::StatusOr<uint32_t> NewSegment();

  const std::shared_ptr<const ScratchFile> file_;
  const size_t row_bytes_;
  const int segment_bits_;
  const size_t segment_bytes_;
  std::vector<Segment> segments_;
  std::vector<bool> in_use_;
  uint32_t serials_ = 0;
  size_t next_to_sweep_ = 0;
  // It keeps the file open too.
  std::shared_ptr<const void> lease_;
  std::deque<Retired> retired_;
};

}  // namespace gradwire
