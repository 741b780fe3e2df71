#include "pserver/storage/change_log.h"

#include <algorithm>

#include "common/rows/buckets.h"
#include "hwy/contrib/sort/vqsort.h"

namespace gradwire {

void ChangeLog::Add(absl::Span<const uint64_t> ids, BucketSize size) {
  constexpr size_t kLeastRoom = 16;
  if (!ids.empty()) buckets_.resize(kBuckets);
  for (const uint64_t id : ids) {
    const uint32_t number = BucketOf(id);
    Bucket& bucket = buckets_[number];
    if (bucket.replaced) continue;
    if (bucket.ids.size() == bucket.ids.capacity()) {
      const size_t all = size(number), distinct = Ids(number).size();
      if (distinct > all / 2) {
        Replace(number);
        continue;
      }
      // The more room there is, the less often the same ids are sorted again.
      bucket.ids.reserve(std::min(std::max(4 * distinct, all / 16), all / 4 * 3) + kLeastRoom);
    }
    bucket.ids.push_back(id);
  }
}

void ChangeLog::Replace(uint32_t bucket) {
  buckets_.resize(kBuckets);
  buckets_[bucket] = {.replaced = true};
}

absl::Span<const uint64_t> ChangeLog::Ids(uint32_t number) {
  if (buckets_.empty()) return {};
  RawVector<uint64_t>& ids = buckets_[number].ids;
  if (buckets_[number].sorted == ids.size()) return ids;
  thread_local const hwy::Sorter sorter;
  sorter(ids.data(), ids.size(), hwy::SortAscending());
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  buckets_[number].sorted = ids.size();
  return ids;
}

size_t ChangeLog::EstimateCount(uint32_t bucket) const {
  return buckets_.empty() ? 0 : (buckets_[bucket].sorted + buckets_[bucket].ids.size() + 1) / 2;
}

}  // namespace gradwire
