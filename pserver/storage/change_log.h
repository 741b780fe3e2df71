#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "common/base/raw_vector.h"
#include "pserver/storage/stripes.h"

namespace gradwire {

// The ids of one table that have been updated or removed since a checkpoint. Once over half of a
// stripe's ids have, it only notes that the stripe is to be replaced whole. So it takes 6 bytes for
// each of the table's ids at most, beyond a few for each stripe.
class ChangeLog {
 public:
  // Gives the number of ids that the table has in some buckets.
  using CountIds = absl::FunctionRef<size_t(Range buckets)>;

  explicit ChangeLog(Stripes stripes) : stripes_(stripes), logs_(stripes.count()) {}

  // It is fastest if the ids are in order of bucket.
  void Add(absl::Span<const uint64_t> ids, CountIds count);
  // These two deal with the bucket's whole stripe.
  void Replace(uint32_t bucket) { logs_[stripes_.Of(bucket)] = {.replaced = true}; }
  bool IsReplaced(uint32_t bucket) const { return logs_[stripes_.Of(bucket)].replaced; }

  // About how many ids an increment would have.
  size_t EstimateCount(CountIds count);
  // The ids of a stripe that is not replaced, distinct and in rising order.
  absl::Span<const uint64_t> Ids(uint32_t stripe);
  const Stripes& stripes() const { return stripes_; }

 private:
  struct Log {
    // The first `sorted` are distinct and in order. The rest may repeat any.
    RawVector<uint64_t> ids;
    size_t sorted = 0;
    bool replaced = false;
  };

  Stripes stripes_;
  std::vector<Log> logs_;
};

}  // namespace gradwire
