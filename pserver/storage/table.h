#pragma once

#include <optional>

#include "common/optimizer/kernels.h"
#include "common/rows/row_page.h"
#include "common/rows/row_threads.h"
#include "common/rows/rows.h"
#include "common/rows/table_spec.h"
#include "pserver/storage/record_map.h"
#include "pserver/storage/row_format.h"

namespace gradwire {

// The rows of one table that one process holds. All that it decides, it decides for each bucket
// from that bucket's ids alone, so it does not matter which buckets lie together. Even its const
// methods are for one thread at a time.
class Table {
 public:
  // `spec` is valid. It remembers where the rows of its last few reads lie, of up to this many ids.
  Table(v1::TableSpec spec, const BufferPool& pool, size_t remembered_ids = 1 << 20);

  void UseThreads(RowThreads threads) { threads_ = threads; }

  void Read(absl::Span<const uint64_t> ids, bool training, float* values) const;
  v1::TableCount Count(absl::Span<const uint32_t> buckets) const;
  // These two deal with one bucket, and leave out the page's `updates`. `wanted` has passed
  // CheckRowPage. With `frozen`, the page is as it was at the last Freeze.
  RowPage ReadPage(const v1::RowPage& wanted, bool frozen = false) const;
  absl::Status WritePage(const RowPage& page);
  // Forgets a bucket that has moved elsewhere. Later rows take its memory.
  void DropBucket(uint32_t bucket);

  // From now on a record is copied before it first changes, so that pages can be read as they are
  // now. ThawBelow ends that for the buckets before this one, and says whether memory has sufficed.
  void Freeze();
  absl::Status ThawBelow(uint32_t bucket);

  // The ids of one term of a sum of gradients, and where each is among the ids of the sum.
  struct Term {
    absl::Span<const uint64_t> ids;
    RawVector<uint32_t> positions;
  };
  // Admits and updates the rows of `gradients`, each times `weight`. `number` counts the table's
  // updates from 1. False if a result is not finite. If the gradients are a sum, its `terms` let it
  // use what their trainers' reads have found.
  absl::StatusOr<bool> Update(const UpdateRule& rule, uint64_t number, const Rows& gradients,
                              float weight, absl::Span<const Term> terms = {});
  // Expires and evicts. Call it after each update, with the number of steps that are now done.
  void Settle(uint64_t steps);

  const v1::TableSpec& spec() const { return spec_; }
  uint64_t bytes() const { return rows_.map.bytes() + candidates_.map.bytes(); }

 private:
  // If the table has a use for it, each record ends in the step at which its id was last seen.
  struct Records {
    Records(size_t contents, bool stamped, const BufferPool& pool)
        : map(contents + 2 * stamped, pool), stamp(contents), size(contents + 2 * stamped) {}
    // The step at which a record's id was last seen. It is below 0 if that was before the state was
    // loaded.
    int64_t LastSeen(const float* record) const;

    RecordMap map;
    const size_t stamp;
    const size_t size;
    // For each id that has changed since Freeze: its record then, and a 1 if it had one.
    std::optional<RecordMap> frozen;
  };

  // Some ids, and where their records lie.
  struct Found {
    RawVector<uint64_t> ids;
    RawVector<float*> rows;
    uint64_t erasures = 0;
  };

  void Find(absl::Span<const uint64_t> ids, float** rows) const;
  // Where a recent read of just these ids has found their rows. It is null if there was none, or if
  // they may be gone. An id that had no row then may have one by now.
  const RawVector<float*>* Recall(absl::Span<const uint64_t> ids) const;
  // Like Find, with the help of Recall.
  RawVector<float*> FindAgain(absl::Span<const uint64_t> ids, absl::Span<const Term> terms) const;
  void ReadFound(absl::Span<const uint64_t> ids, const float* const* rows, bool initial,
                 float* values) const;
  // An expired record is as good as gone, so it does not matter when it is swept away.
  bool Alive(const Records& records, const float* record) const;
  void Stamp(const Records& records, float* record, int64_t step) const;
  bool AliveAt(int64_t steps, const Records& records, const float* record) const;
  // A bucket's lowest live ids from `first` on, in order.
  Found Lowest(const Records& records, const RowScan& scan, bool frozen) const;
  void Preserve(Records& records, uint64_t id);
  void Erase(Records& records, absl::Span<const uint64_t> ids);
  // The values that the rows of the ids at these positions start with, exactly as the rows will
  // hold them.
  RawVector<float> InitialValues(absl::Span<const uint64_t> ids,
                                 absl::Span<const uint32_t> positions) const;
  // Counts the sightings of an id that has no live row, and returns whether it is to get one.
  absl::StatusOr<bool> Admit(uint64_t id, uint32_t sightings);
  // Replaces each of `rows` that is not alive by a new row, or by null if its id is not admitted.
  // A new row has its initial values, and zeros as its optimizer state.
  absl::Status AddMissingRows(const Rows& gradients, RawVector<float*>& rows);
  void Trim(Records& records, uint32_t bucket, bool sweep);

  const v1::TableSpec spec_;
  const BufferPool pool_;
  const size_t width_;
  const RowFormat format_;
  const int64_t expire_after_;
  const bool stamped_;
  const size_t remembered_ids_;
  RowThreads threads_;
  Records rows_;
  // The ids that are on their way to admission. Each record holds how often its id has occurred.
  Records candidates_;
  int64_t steps_ = 0;
  int64_t frozen_steps_ = 0;
  uint32_t thawed_ = kBuckets;
  absl::Status frozen_status_;
  // Those of recent reads. An update mostly has the same ids, and finding them would take much of
  // its time.
  mutable std::array<Found, 8> found_;
  mutable size_t finds_ = 0;
};

}  // namespace gradwire
