#include "common/rows/buckets.h"

#include <algorithm>

namespace gradwire {

std::vector<uint32_t> BucketsOf(const v1::PserverProgram& partition, uint32_t table) {
  std::vector<uint32_t> buckets;
  for (const v1::BucketRange& range : partition.buckets(table).ranges()) {
    for (uint32_t bucket = range.begin(); bucket < range.end(); ++bucket) buckets.push_back(bucket);
  }
  return buckets;
}

Range RangeFrom(const v1::PserverProgram& partition, uint32_t table, uint32_t bucket) {
  for (const v1::BucketRange& range : partition.buckets(table).ranges()) {
    if (bucket < range.end()) return {range.begin(), range.end()};
  }
  return {kBuckets, kBuckets};
}

uint32_t PartitionOfBucket(const v1::Plan& plan, uint32_t table, uint32_t bucket) {
  const auto holds = [&](const auto& each) { return HoldsBucket(each, table, bucket); };
  return std::ranges::find_if(plan.pservers(), holds) - plan.pservers().begin();
}

size_t CountBefore(absl::Span<const uint64_t> ids, size_t bucket) {
  const auto is_before = [bucket](uint64_t id) { return BucketOf(id) < bucket; };
  return std::partition_point(ids.begin(), ids.end(), is_before) - ids.begin();
}

size_t Runs::ids() const {
  size_t count = 0;
  for (const Range& run : *this) count += run.size();
  return count;
}

Runs RunsOf(const v1::PserverProgram& partition, uint32_t table, absl::Span<const uint64_t> ids) {
  Runs runs;
  for (const v1::BucketRange& range : partition.buckets(table).ranges())
    runs.push_back({CountBefore(ids, range.begin()), CountBefore(ids, range.end())});
  return runs;
}

}  // namespace gradwire
