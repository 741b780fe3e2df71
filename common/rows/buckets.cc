#include "common/rows/buckets.h"

#include <algorithm>

namespace gradwire {

uint32_t PartitionOfBucket(const v1::Plan& plan, uint32_t table, uint32_t bucket) {
  const auto holds = [&](const auto& each) { return BucketsOf(each, table).contains(bucket); };
  return std::ranges::find_if(plan.pservers(), holds) - plan.pservers().begin();
}

Range RunOf(const v1::PserverProgram& partition, uint32_t table, absl::Span<const uint64_t> ids) {
  const auto first = [&](size_t bucket) -> size_t {
    return std::partition_point(ids.begin(), ids.end(),
                                [=](uint64_t id) { return BucketOf(id) < bucket; }) -
           ids.begin();
  };
  const Range buckets = BucketsOf(partition, table);
  return {first(buckets.begin), first(buckets.end)};
}

}  // namespace gradwire
