#pragma once

#include <bit>
#include <vector>

#include "pserver/storage/stripes.h"

namespace gradwire {

// A Bloom filter of ids with one hash. The bits of a stripe lie together, and fit in the cache.
class IdFilter {
 public:
  explicit IdFilter(const Stripes& stripes)
      : bits_(stripes.count() * kStripeBits), shift_(64 - std::countr_zero(bits_.size())) {}

  void Add(uint64_t id) { bits_[HashOfId(id) >> shift_] = true; }
  bool MayHave(uint64_t id) const { return bits_[HashOfId(id) >> shift_]; }

 private:
  static constexpr size_t kStripeBits = 32 << 10;

  std::vector<bool> bits_;
  int shift_;
};

}  // namespace gradwire
