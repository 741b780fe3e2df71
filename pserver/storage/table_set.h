#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/plan/page.h"
#include "common/rows/row_union.h"
#include "proto/internal/pserver.pb.h"
#include "pserver/storage/table.h"

namespace gradwire {

// One share's gradients for the tables that it used, in order of table.
struct RowContribution {
  uint32_t trainer = 0;
  float weight = 1;
  std::vector<Rows> tables;
  // The share's first slice.
  uint32_t first_slice = 0;
};

// The rows that a trainer has asked for.
struct RowsRead {
  // Only the tables and the ids are set.
  std::vector<OwnedRows> asked;
  // The rows of all those ids, in order.
  std::shared_ptr<RawVector<float>> values;

  Payload AsPayload() const;
};

// A step's gradients for one table, which refer to the contributions' memory.
struct MergedRows {
  // The contributions that have this table, in order of slice, each with its trainer.
  std::vector<std::pair<uint32_t, Rows>> parts;
  // If there is only one, it needs no copy.
  OwnedRows sum;
  std::vector<Table::Term> terms_of_sum;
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
  // Shares the rows of `old`, which has the same tables. `old` stays whole, whatever is written to
  // the buckets that it does not hold, until DropForeignBuckets is called.
  void Inherit(const TableSet& old) { tables_ = old.tables_; }
  void DropForeignBuckets();

  size_t size() const { return tables_.size(); }
  const Table& operator[](size_t table) const { return tables_[table]->rows; }
  std::vector<v1::TableCount> Count() const;

  // Answers a trainer's request for rows by id.
  absl::StatusOr<RowsRead> Read(const wire::ReadRows& request, const Payload& ids) const;
  // Reads up to `page.count()` rows in their saved order, from the header's bucket and first id on
  // and through the later buckets of that range. It sets the header's count and updates.
  absl::StatusOr<Payload> ReadRows(v1::RowPage& page) const;
  // Reads one page of a bucket's rows or candidates, with all their state, from `first` on.
  absl::StatusOr<Page> ReadWholePage(const v1::RowPage& from) const;
  absl::Status WritePage(const v1::RowPage& header, const Payload& payload);
  absl::Status WritePage(const v1::TablePage& page);

  Page TablePage(uint32_t table) const;
  // The pages of rows as they are now, whatever steps follow. There may be one such source at a
  // time, which must not outlive this, and is for the thread that uses this.
  PageSource Snapshot();

  // The result has one entry for each table. The contributions are in order of slice, and are
  // added as the tree below `root` says.
  std::vector<MergedRows> Merge(absl::Span<const RowContribution> contributions,
                                SliceRun root = {});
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
    // Rows grow one step older in this many updates. In a relaxed job it is a step's parts.
    uint32_t updates_per_step = 1;
  };
  absl::Status Apply(absl::Span<const MergedRows> merged, const Update& update);

 private:
  struct Entry {
    Entry(const v1::TableSpec& spec, const BufferPool& pool, size_t remembered_ids)
        : rows(spec, pool, remembered_ids) {}

    Table rows;
    // The updates in which the table has had a gradient, for Adam's bias correction and the bits of
    // stochastic rounding. Pages carry it, so it goes on counting after a resume or a move.
    uint64_t updates = 0;
    // The steps since the table was made, and the updates since the last of them, with a gradient
    // or not.
    uint64_t steps = 0;
    uint32_t updates_of_step = 0;
  };

  absl::Status CheckOwnBucket(const v1::RowPage& page) const;
  Page WholePage(v1::RowPage from, bool frozen) const;
  // The snapshot's next page that is not empty, or its first if `last` is no page of rows.
  std::optional<Page> NextPage(const v1::StatePage& last) const;
  absl::Status Blame(size_t table, const MergedRows& merged, uint64_t step) const;
  absl::Status CheckMemory() const;

  const v1::PserverProgram& program_;
  const uint64_t memory_;
  std::vector<std::shared_ptr<Entry>> tables_;
  RowThreads threads_;
  // Merge's working memory.
  RowUnion union_;
};

}  // namespace gradwire
