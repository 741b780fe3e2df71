#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "common/plan/page.h"
#include "common/rows/id_set.h"
#include "proto/internal/pserver.pb.h"
#include "pserver/storage/table.h"

namespace gradwire {

// One slice's gradients for the tables that it used, in order of table.
struct RowContribution {
  uint32_t trainer = 0;
  float weight = 1;
  std::vector<Rows> tables;
};

// A step's gradients for one table, which refer to the contributions' memory.
struct MergedRows {
  // The contributions that have this table, in order of slice, each with its trainer.
  std::vector<std::pair<uint32_t, Rows>> parts;
  // If there is only one, it needs no copy.
  OwnedRows sum;
  float weight = 1;

  Rows rows() const { return parts.size() == 1 ? parts[0].second : sum.view(); }
};

// What tables may take of this much free memory, which leaves some for the messages and for other
// processes.
inline uint64_t DefaultTableMemory(uint64_t free) { return free / 4 * 3; }

// A partition's buckets of every table, and what a step does to them. A call that returns
// INVALID_ARGUMENT has changed nothing.
class TableSet {
 public:
  // `program` is valid, and must outlive it. Tables that come to take more than `memory` bytes are
  // an error.
  TableSet(const v1::PserverProgram& program, uint64_t memory);

  void UseThreads(RowThreads threads);

  size_t size() const { return tables_.size(); }
  const Table& operator[](size_t table) const { return tables_[table].rows; }
  std::vector<v1::TableCount> Count() const;

  // The payload of the response to a trainer's request for rows by id.
  absl::StatusOr<Payload> Read(const wire::ReadRows& request, const Payload& ids) const;
  // Reads up to `page.count()` rows in their saved order, from the header's bucket and first id on
  // and through the partition's later buckets. It sets the header's count and updates.
  absl::StatusOr<Payload> ReadRows(v1::RowPage& page) const;
  absl::Status WritePage(const v1::RowPage& header, const Payload& payload);
  absl::Status WritePage(const v1::TablePage& page);

  Page TablePage(uint32_t table) const;
  // The next page of rows that is not empty, or the first if `last` is no page of rows.
  absl::StatusOr<std::optional<Page>> PageAfter(const v1::StatePage& last) const;
  // Those pages as they are now, whatever steps follow. There may be one such source at a time,
  // which must not outlive this, and is for the thread that uses this.
  PageSource Snapshot();

  // The result has one entry for each table. The contributions are in order of slice.
  std::vector<MergedRows> Merge(absl::Span<const RowContribution> contributions);
  // The sum of squares of each of the partition's buckets, table by table. An error names the
  // gradient that is not finite.
  absl::StatusOr<std::vector<double>> SumsOfSquares(absl::Span<const MergedRows> merged,
                                                    uint64_t step) const;

  struct Update {
    const v1::Hyperparameters& hyperparameters;
    // That of the whole model's merged gradient, if the update clips.
    double sum_of_squares = 0;
    // The step that errors name.
    uint64_t step = 0;
    // Rows grow one step older in this many updates. In a relaxed job it is the number of trainers.
    uint32_t updates_per_step = 1;
  };
  absl::Status Apply(absl::Span<const MergedRows> merged, const Update& update);

 private:
  struct Entry {
    Entry(const v1::TableSpec& spec, const BufferPool& pool, size_t remembered_ids)
        : rows(spec, pool, remembered_ids) {}

    Table rows;
    // The updates in which the table has had a gradient, for Adam's bias correction.
    uint64_t updates = 0;
    // The updates since the table was made, with a gradient or not.
    uint64_t clock = 0;
  };

  absl::Status CheckOwnBucket(const v1::RowPage& page) const;
  std::optional<Page> NextPage(const v1::StatePage& last, bool frozen) const;
  absl::Status Blame(size_t table, const MergedRows& merged, uint64_t step) const;
  absl::Status CheckMemory() const;

  const v1::PserverProgram& program_;
  const uint64_t memory_;
  std::deque<Entry> tables_;
  RowThreads threads_;
  // Merge's working memory.
  IdSet ids_;
  std::vector<uint32_t> positions_;
};

}  // namespace gradwire
