#include "common/rows/buckets.h"

#include <algorithm>

namespace gradwire {

Range Place::Buckets(uint32_t table) const {
  const size_t turn = (pserver + pservers - table % pservers) % pservers;
  const auto first = [&](size_t index) { return (index * kBuckets + pservers - 1) / pservers; };
  return {first(turn), first(turn + 1)};
}

Range Place::Run(uint32_t table, absl::Span<const uint64_t> ids) const {
  const auto first = [&](size_t bucket) -> size_t {
    return std::partition_point(ids.begin(), ids.end(),
                                [=](uint64_t id) { return BucketOf(id) < bucket; }) -
           ids.begin();
  };
  const Range buckets = Buckets(table);
  return {first(buckets.begin), first(buckets.end)};
}

}  // namespace gradwire
