#pragma once

#include <cstring>
#include <optional>

#include "pserver/storage/id_filter.h"
#include "pserver/storage/record_map.h"
#include "pserver/storage/row_store.h"

namespace gradwire {

// A table's rows, or its candidates for admission: a record for each id, with the step at which
// that id was last seen. While it is frozen, it also keeps the records as they were then.
class Records {
 public:
  // With no `expire_after`, records live for ever. Only a `stamped` one knows when it was seen.
  Records(std::unique_ptr<RowStore> store, bool stamped, int64_t expire_after,
          const BufferPool& pool);

  const RecordMap& map() const { return map_; }
  RowStore& store() const { return *store_; }
  // A record's stamp lies this many floats from its start.
  size_t stamp_offset() const { return stamp_; }

  // The step is below 0 if that was before the state was loaded.
  int64_t LastSeen(const float* record) const {
    int64_t step = 0;
    std::memcpy(&step, record + stamp_, sizeof step);
    return step;
  }
  void Stamp(float* record, int64_t step) const {
    if (stamped_) std::memcpy(record + stamp_, &step, sizeof step);
  }
  // An expired record is as good as gone, so it does not matter when it is swept away.
  bool AliveAt(int64_t steps, const float* record) const {
    return record != nullptr && (expire_after_ == 0 || LastSeen(record) + expire_after_ > steps);
  }

  struct Created {
    float* record = nullptr;
    float* contents = nullptr;
  };
  // Gives an id new contents, which are undefined. `old` is its record so far, or null.
  absl::StatusOr<Created> Create(uint64_t id, const float* old);
  void Erase(uint64_t id);
  void EraseBucket(uint32_t bucket);
  absl::Status Reserve(uint32_t bucket, size_t records) { return map_.Reserve(bucket, records); }

  // From now on, Preserve an id before it is created, changed or erased.
  void Freeze(Stripes stripes);
  void Preserve(absl::Span<const uint64_t> ids);
  // The same, for a caller that has found the ids' records.
  void Preserve(absl::Span<const uint64_t> ids, const float* const* records);
  // The buckets before this one need no more copies. Says whether memory has sufficed for them.
  absl::Status ThawBelow(uint32_t bucket);

  // Until the result is gone, the disk keeps the contents that the records had at Freeze.
  std::shared_ptr<const void> FrozenLease() const { return lease_; }

  // Like the map's Find, but it gives the records as they were at Freeze.
  void FindFrozen(absl::Span<const uint64_t> ids, float** records) const;
  // The ids that were alive at Freeze, after `steps`. The buckets lie in one of Freeze's stripes.
  RawVector<uint64_t> FrozenIds(Range buckets, int64_t steps) const;

 private:
  // A copy of a record ends in one of these.
  enum CopyKind { kOfNothing, kPlain, kNeedsDestroy };

  float* FindCopy(uint64_t id) const { return copied_->MayHave(id) ? copies_->Find(id) : nullptr; }

  const std::unique_ptr<RowStore> store_;
  const bool stamped_;
  const int64_t expire_after_;
  const size_t stamp_;
  const size_t size_;
  const BufferPool pool_;
  RecordMap map_;

  // The copies of the records that have changed since Freeze.
  std::optional<RecordMap> copies_;
  // Most ids have no copy, which this tells faster.
  std::optional<IdFilter> copied_;
  std::shared_ptr<const void> lease_;
  uint32_t thawed_ = kBuckets;
  absl::Status frozen_status_;
};

}  // namespace gradwire
