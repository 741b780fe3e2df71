#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "common/rows/buckets.h"

namespace gradwire {

// A Bloom filter of ids with one hash. The bits of a bucket lie together, so they stay in the cache
// while that bucket is read.
class IdFilter {
 public:
  // For a small share of this many ids. It takes 1 MiB at most.
  explicit IdFilter(size_t ids)
      : bits_(std::bit_ceil(std::clamp<size_t>(2 * ids, 64, 8 << 20))),
        shift_(64 - std::countr_zero(bits_.size())) {}

  void Add(uint64_t id) { bits_[HashOfId(id) >> shift_] = true; }
  bool MayHave(uint64_t id) const { return bits_[HashOfId(id) >> shift_]; }

 private:
  std::vector<bool> bits_;
  int shift_;
};

}  // namespace gradwire
