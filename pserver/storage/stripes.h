#pragma once

#include <algorithm>
#include <bit>

#include "common/rows/buckets.h"

namespace gradwire {

// Groups a table's buckets into equal stripes of neighbours. A checkpoint works on one stripe at a
// time. A small table's bucket has too few ids to repay that, and a large table has too many.
class Stripes {
 public:
  // Each stripe is one bucket.
  Stripes() = default;
  // For a table whose largest bucket has this many ids.
  explicit Stripes(size_t bucket_ids)
      : bits_(std::countr_zero(
            std::bit_floor(std::clamp<size_t>(kIds / (bucket_ids + 1), 1, kBuckets)))) {}

  uint32_t count() const { return kBuckets >> bits_; }
  uint32_t Of(uint32_t bucket) const { return bucket >> bits_; }
  Range BucketsIn(size_t stripe) const { return {stripe << bits_, (stripe + 1) << bits_}; }

 private:
  static constexpr size_t kIds = 16 << 10;

  int bits_ = 0;
};

}  // namespace gradwire
