// Where an id belongs, as TableSpec in proto/plan.proto defines it.

#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "common/base/random.h"
#include "common/plan/limits.h"
#include "proto/plan.pb.h"

namespace gradwire {

// No two ids have the same hash.
inline uint64_t HashOfId(uint64_t id) { return RandomAt(id, 0); }
inline uint32_t BucketOfHash(uint64_t hash) { return hash >> 56; }
inline uint32_t BucketOf(uint64_t id) { return BucketOfHash(HashOfId(id)); }

// The order of a saved table.
inline bool InSavedOrder(uint64_t a, uint64_t b) {
  return std::pair(BucketOf(a), a) < std::pair(BucketOf(b), b);
}

// How many of the ids, which are in order of bucket, lie before this one.
size_t CountBefore(absl::Span<const uint64_t> ids, size_t bucket);

struct Range {
  size_t begin = 0;
  size_t end = 0;

  size_t size() const { return end - begin; }
  bool contains(size_t index) const { return index >= begin && index < end; }
};

// The buckets of one table that a partition holds, in order.
std::vector<uint32_t> BucketsOf(const v1::PserverProgram& partition, uint32_t table);

// The first of the partition's ranges that has this bucket or a later one. It is empty, and begins
// at kBuckets, if there is none.
Range RangeFrom(const v1::PserverProgram& partition, uint32_t table, uint32_t bucket);

inline bool HoldsBucket(const v1::PserverProgram& partition, uint32_t table, uint32_t bucket) {
  return RangeFrom(partition, table, bucket).contains(bucket);
}

// The partition that holds a bucket.
uint32_t PartitionOfBucket(const v1::Plan& plan, uint32_t table, uint32_t bucket);

// The positions of some ids in a list.
struct Runs : absl::InlinedVector<Range, 1> {
  size_t ids() const;
};

// Finds a partition's ids in a list that is in order of bucket, with one run for each of its
// ranges.
Runs RunsOf(const v1::PserverProgram& partition, uint32_t table, absl::Span<const uint64_t> ids);

}  // namespace gradwire
