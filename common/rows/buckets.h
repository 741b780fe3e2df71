// Where an id belongs, as TableSpec in proto/plan.proto defines it.

#pragma once

#include <cstdint>
#include <utility>

#include "absl/types/span.h"
#include "common/base/random.h"

namespace gradwire {

inline constexpr uint32_t kBuckets = 256;

// No two ids have the same.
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

// One of a job's pservers.
struct Place {
  uint32_t pserver = 0;
  uint32_t pservers = 1;

  static Place Of(uint32_t table, uint32_t bucket, uint32_t pservers) {
    return {(bucket * pservers / kBuckets + table) % pservers, pservers};
  }

  // They are neighbours, so its part of a list of ids in order of bucket is one run.
  Range Buckets(uint32_t table) const;
  Range Run(uint32_t table, absl::Span<const uint64_t> ids) const;
};

}  // namespace gradwire
