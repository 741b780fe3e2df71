// Where an id belongs, as TableSpec in proto/plan.proto defines it.

#pragma once

#include <cstdint>
#include <utility>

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

struct Range {
  size_t begin = 0;
  size_t end = 0;

  size_t size() const { return end - begin; }
  bool contains(size_t index) const { return index >= begin && index < end; }
};

// The buckets of one table that a partition holds.
inline Range BucketsOf(const v1::PserverProgram& partition, uint32_t table) {
  return {partition.buckets(table).begin(), partition.buckets(table).end()};
}

// The partition that holds a bucket.
uint32_t PartitionOfBucket(const v1::Plan& plan, uint32_t table, uint32_t bucket);

// The positions of a partition's ids in a list that is in order of bucket. They are one run, since
// its buckets are neighbours.
Range RunOf(const v1::PserverProgram& partition, uint32_t table, absl::Span<const uint64_t> ids);

}  // namespace gradwire
