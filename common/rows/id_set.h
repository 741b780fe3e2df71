#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "common/base/raw_vector.h"

namespace gradwire {

// The distinct ids of a batch. Its memory is kept from one batch to the next.
class IdSet {
 public:
  void Clear();
  // Writes each id's position in `ids()`.
  void Add(absl::Span<const uint64_t> ids, uint32_t* positions);

  // Puts the ids in order of bucket, and within each in the order in which they came. Each position
  // that Add wrote must then go through Renumber, and no more may be added.
  void SortByBucket();
  void Renumber(absl::Span<uint32_t> positions) const;

  // All of the above, for one list.
  void Index(absl::Span<const uint64_t> ids, std::vector<uint32_t>& positions);

  absl::Span<const uint64_t> ids() const { return {ids_.data() + 1, ids_.size() - 1}; }

 private:
  void Rebuild(size_t slots);

  // From position 1. The first stands for an empty slot.
  RawVector<uint64_t> ids_ = {0};
  // Open addressing over those positions, at most a third full.
  std::vector<uint32_t> slots_ = std::vector<uint32_t>(64);
  RawVector<uint32_t> moved_to_;
  RawVector<uint64_t> sorted_;
};

}  // namespace gradwire
