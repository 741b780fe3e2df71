#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "common/base/raw_vector.h"

namespace gradwire {

// The ids of one table that have been updated or removed since a checkpoint. Once over half of a
// bucket's ids have, it only notes that the bucket is to be replaced whole. So it takes 6 bytes for
// each of the table's ids at most, beyond a few for each bucket.
class ChangeLog {
 public:
  // Gives the number of ids that the table has in a bucket.
  using BucketSize = absl::FunctionRef<size_t(uint32_t bucket)>;

  void Add(absl::Span<const uint64_t> ids, BucketSize size);
  void Replace(uint32_t bucket);

  bool IsReplaced(uint32_t bucket) const { return !buckets_.empty() && buckets_[bucket].replaced; }
  // These two are for a bucket that is not replaced. The ids are distinct and in rising order.
  absl::Span<const uint64_t> Ids(uint32_t bucket);
  size_t EstimateCount(uint32_t bucket) const;

 private:
  struct Bucket {
    // The first `sorted` are distinct and in order. The rest may repeat any.
    RawVector<uint64_t> ids;
    size_t sorted = 0;
    bool replaced = false;
  };

  // It is empty until the first change.
  std::vector<Bucket> buckets_;
};

}  // namespace gradwire
