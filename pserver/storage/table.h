#pragma once

#include <optional>

#include "common/optimizer/kernels.h"
#include "common/rows/row_page.h"
#include "common/rows/row_threads.h"
#include "common/rows/rows.h"
#include "common/rows/table_spec.h"
#include "pserver/storage/change_log.h"
#include "pserver/storage/records.h"
#include "pserver/storage/row_format.h"

namespace gradwire {

// The rows of one table that one process holds. All that it decides, it decides for each bucket
// from that bucket's ids alone, so it does not matter which buckets lie together. Even its const
// methods are for one thread at a time.
//
// A call that takes DiskReads adds the rows that are on disk there, and its result is whole once
// those are delivered. table.cc has the steps, and table_pages.cc the pages and snapshots.
class Table {
 public:
  struct Options {
    // It is for rows of RowFormat::size floats. With none, they are all in memory.
    std::unique_ptr<RowStore> store;
    // The table remembers where the rows of its last few reads lie, of up to this many ids.
    size_t remembered_ids = 1 << 20;
  };
  // `spec` is valid.
  Table(v1::TableSpec spec, const BufferPool& pool, Options options);
  Table(v1::TableSpec spec, const BufferPool& pool) : Table(std::move(spec), pool, {}) {}

  void UseThreads(RowThreads threads) { threads_ = threads; }

  // `values` must stay until the reads are delivered, which is for the table's own thread.
  void Read(absl::Span<const uint64_t> ids, bool training, float* values, DiskReads& reads) const;
  // Has `reads` bring the rows into memory, so that a later Read need not wait for the disk.
  void PrepareRead(absl::Span<const uint64_t> ids, DiskReads& reads) const;
  v1::TableCount Count(absl::Span<const uint32_t> buckets) const;

  // The ids of one term of a sum of gradients, and where each is among the ids of the sum.
  struct Term {
    absl::Span<const uint64_t> ids;
    RawVector<uint32_t> positions;
  };
  // Has `reads` bring the rows of an update into memory, so that Update need not wait for the disk.
  void PrepareUpdate(absl::Span<const uint64_t> ids, absl::Span<const Term> terms,
                     DiskReads& reads) const;
  // Admits and updates the rows of `gradients`, each times `weight`. `number` counts the table's
  // updates from 1. False if a result is not finite. If the gradients are a sum, its `terms` let it
  // use what their trainers' reads have found.
  absl::StatusOr<bool> Update(const UpdateRule& rule, uint64_t number, const Rows& gradients,
                              float weight, absl::Span<const Term> terms = {});
  // Expires and evicts. Call it after each update, with the number of steps that are now done.
  void Settle(uint64_t steps);

  // These two deal with one bucket, and leave out the page's `updates`. `wanted` has passed
  // CheckRowPage. Any thread may deliver the reads, for as long as the page's records live.
  RowPage ReadPage(const v1::RowPage& wanted, DiskReads& reads) const;
  absl::Status WritePage(const RowPage& page);
  // Forgets a bucket that has moved elsewhere or is replaced. Later rows take its memory.
  void DropBucket(uint32_t bucket);

  // Begins to log changes anew, and returns the log so far. With none, that is empty.
  ChangeLog RestartLog();
  // About how many ids have changed since then.
  size_t CountChanges();
  // With the candidates, and with expired ids that have not been swept away.
  size_t CountIds(Range buckets) const;

  // From now on a record is copied before it first changes, so that pages can be read as they are
  // now. ThawBelow ends that for the buckets before this one, and says whether memory has sufficed.
  void Freeze();
  absl::Status ThawBelow(uint32_t bucket);
  // These three are as of the last Freeze. The live ids come in no particular order. A page gets
  // the records of `ids`, and lists those that have none as removed.
  const Stripes& frozen_stripes() const { return frozen_stripes_; }
  RawVector<uint64_t> FrozenIds(Range buckets, bool candidates) const;
  RowPage ReadFrozen(const v1::RowPage& header, absl::Span<const uint64_t> ids,
                     DiskReads& reads) const;

  const v1::TableSpec& spec() const { return spec_; }
  // The memory of the ids, and of the rows unless they use the disk.
  uint64_t bytes() const { return rows_.map().bytes() + candidates_.map().bytes(); }

 private:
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
  // Makes each of the records null that has expired.
  void DropExpired(absl::Span<float*> rows) const;
  // `rows` are contents, or null for an id that is to read as if it had no row.
  void ReadFound(absl::Span<const uint64_t> ids, const float* const* rows, bool initial,
                 float* values) const;
  // The values that the rows of the ids at these positions start with, exactly as the rows will
  // hold them.
  RawVector<float> InitialValues(absl::Span<const uint64_t> ids,
                                 absl::Span<const uint32_t> positions) const;
  // Counts the sightings of an id that has no live row, and returns whether it is to get one.
  absl::StatusOr<bool> Admit(uint64_t id, uint32_t sightings);
  // Replaces each of `rows` that is not alive by a new row, or by null if its id is not admitted.
  // A new row has its initial values, and zeros as its optimizer state.
  absl::Status AddMissingRows(const Rows& gradients, RawVector<float*>& rows);
  void LogChanges(absl::Span<const uint64_t> ids);
  void Erase(Records& records, absl::Span<const uint64_t> ids);
  void Trim(Records& records, uint32_t bucket, bool sweep);

  Stripes ChooseStripes() const;
  // Adds the ages and the contents of a page's ids, whose records are `rows`.
  void FillPage(RowPage& page, RawVector<float*> rows, int64_t steps, DiskReads& reads) const;
  // Erases the ids that a page which is being written says are gone.
  void EraseAbsent(Records& records, const RowPage& page);

  const v1::TableSpec spec_;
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
  Stripes frozen_stripes_;
  // There is none until the first checkpoint.
  std::optional<ChangeLog> log_;
  // Those of recent reads. An update mostly has the same ids, and finding them would take much of
  // its time.
  mutable std::array<Found, 8> found_;
  mutable size_t finds_ = 0;
};

}  // namespace gradwire
