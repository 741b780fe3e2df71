#include "pserver/storage/row_file.h"

#include <algorithm>
#include <cstring>

#include "common/base/random.h"

namespace gradwire {
namespace {

std::shared_ptr<const void> NewLease(const std::shared_ptr<const ScratchFile>& file) {
  return std::make_shared<std::shared_ptr<const ScratchFile>>(file);
}

}  // namespace

RowFile::RowFile(std::shared_ptr<const ScratchFile> file, size_t row_bytes, int segment_bits)
    : file_(std::move(file)),
      row_bytes_(row_bytes),
      segment_bits_(segment_bits),
      segment_bytes_(direct_io::Aligned(row_bytes << segment_bits)),
      lease_(NewLease(file_)) {}

absl::StatusOr<uint32_t> RowFile::NewSegment() {
  // An old lease covers the segments that were retired under later ones too.
  for (; !retired_.empty() && retired_.front().lease.expired(); retired_.pop_front()) {
    std::vector<uint32_t>& free = retired_.front().segments;
    if (free.empty()) continue;
    const uint32_t segment = free.back();
    free.pop_back();
    return segment;
  }
  if (in_use_.size() >= kSlots)
    return file_->Error("a pserver has room for 2^30 rows of one size there; use more pservers");
  segments_.emplace_back();
  in_use_.resize(segments_.size() << segment_bits_);
  return segments_.size() - 1;
}

absl::StatusOr<RowFile::Batch> RowFile::Append(absl::Span<const RowHeader* const> rows) {
  const size_t count = (rows.size() + slots_per_segment() - 1) >> segment_bits_;
  Batch batch{file_, direct_io::NewBuffer(count * segment_bytes_)};
  batch.slots.reserve(rows.size());
  for (size_t i = 0; i < count; ++i) {
    const auto own = rows.subspan(i << segment_bits_, slots_per_segment());
    GW_ASSIGN_OR_RETURN(const uint32_t segment, NewSegment());
    char* const data = &batch.buffer[i * segment_bytes_];
    segments_[segment] = {uint32_t(own.size()), ++serials_, data};
    for (size_t j = 0; j < own.size(); ++j) {
      const uint32_t slot = batch.slots.emplace_back(segment << segment_bits_ | j);
      auto* row = static_cast<RowHeader*>(std::memcpy(data + j * row_bytes_, own[j], row_bytes_));
      row->link = row->Checksum(row_bytes_, RandomAt(serials_, slot));
      in_use_[slot] = true;
    }
    const size_t bytes = own.size() * row_bytes_;
    std::memset(data + bytes, 0, direct_io::Aligned(bytes) - bytes);
    batch.extents.push_back({segment * segment_bytes_, data, direct_io::Aligned(bytes)});
  }
  return batch;
}

void RowFile::Written(const Batch& batch) {
  for (const ScratchFile::Extent& extent : batch.extents)
    segments_[extent.offset / segment_bytes_].unwritten = nullptr;
}

void RowFile::Release(uint32_t slot) {
  in_use_[slot] = false;
  --segments_[slot >> segment_bits_].rows;
}

DiskReads::Place RowFile::PlaceOf(uint32_t slot) const {
  const Segment& segment = segments_[slot >> segment_bits_];
  const size_t within = (slot & (slots_per_segment() - 1)) * row_bytes_;
  return {file_.get(), (slot >> segment_bits_) * segment_bytes_ + within, uint32_t(row_bytes_),
          RandomAt(segment.serial, slot),
          segment.unwritten == nullptr ? nullptr : segment.unwritten + within};
}

std::vector<uint32_t> RowFile::Sweep(size_t rows) {
  // So the whole file is looked at while it grows by a quarter at most.
  constexpr size_t kSpeed = 8;
  std::vector<uint32_t> slots, emptied;
  for (size_t left = std::min(segments_.size(), kSpeed * ((rows >> segment_bits_) + 1));
       left > 0 && slots.size() <= rows; --left) {
    const uint32_t number = next_to_sweep_ = (next_to_sweep_ + 1) % segments_.size();
    Segment& segment = segments_[number];
    if (segment.retired || segment.unwritten || segment.rows > slots_per_segment() / 2) continue;
    if (segment.rows == 0) emptied.push_back(number);
    segment.retired = segment.rows == 0;
    for (size_t j = 0; j < slots_per_segment() && !segment.retired; ++j) {
      if (const uint32_t slot = number << segment_bits_ | j; in_use_[slot]) slots.push_back(slot);
    }
  }
  if (!emptied.empty()) retired_.push_back({std::exchange(lease_, NewLease(file_)), emptied});
  return slots;
}

}  // namespace gradwire
