#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/checkpoint/folder.h"
#include "common/plan/page.h"
#include "common/rows/encoding.h"
#include "common/rows/row_union.h"
#include "proto/internal/pserver.pb.h"
#include "pserver/storage/disk_tier.h"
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

// Where a partition's tables may keep their rows.
struct TableBudget {
  // `table_memory` is the job's option, or 0, and `folder` is --table_dir. The partition may use
  // `free` bytes, but unless the option says so it leaves room for `sharers` - 1 others.
  static TableBudget Of(uint64_t table_memory, const std::string& folder, uint64_t free,
                        uint32_t sharers = 1);

  // Tables that come to take more memory than this are an error. With a folder, it is for their
  // ids.
  uint64_t memory = UINT64_MAX;
  // If there is a folder, the rows beyond `hot_rows` bytes go there.
  std::string folder;
  uint64_t hot_rows = 0;
  // The longest that Deliver and Apply wait for a write. If it is finite, PrepareUpdate must
  // precede each Apply, and its reads take over the waiting.
  absl::Duration patience = absl::InfiniteDuration();
};

// A partition's buckets of every table, and what a step does to them. A call that returns
// INVALID_ARGUMENT has changed nothing.
class TableSet {
 public:
  // `program` is valid, and must outlive it.
  TableSet(const v1::PserverProgram& program, const TableBudget& budget);

  void UseThreads(RowThreads threads);
  // Shares the rows of `old`, which has the same tables. `old` stays whole, whatever is written to
  // the buckets that it does not hold, until DropForeignBuckets is called.
  void Inherit(const TableSet& old);
  void DropForeignBuckets();

  size_t size() const { return tables_.size(); }
  const Table& operator[](size_t table) const { return tables_[table]->rows; }
  std::vector<v1::TableCount> Count() const;

  // Answers a trainer's request for rows by id. The result is whole after Deliver, and empty for a
  // request that is `ahead`.
  absl::StatusOr<RowsRead> Read(const wire::ReadRows& request, const Payload& ids,
                                DiskReads& reads) const;
  // Ends the calls that have added to `reads`, once those have been read.
  absl::Status Deliver(const DiskReads& reads);

  // These two give pages that may need Page::Complete. The first reads up to `wanted.count()` rows
  // in their saved order, from its bucket and first id on and through the later buckets of that
  // range. The second reads one page of a bucket's rows or candidates, with all their state.
  absl::StatusOr<Page> ReadRows(const v1::RowPage& wanted) const;
  absl::StatusOr<Page> ReadWholePage(v1::RowPage from) const;
  absl::Status WritePage(const v1::RowPage& header, const Payload& payload);
  absl::Status WritePage(const v1::TablePage& page);

  // The tables are now as this checkpoint has them, and their changes are logged from here on.
  // Returns each table's changes since the checkpoint that was marked before.
  std::vector<ChangeLog> MarkCheckpoint(CheckpointName name);
  // Whether `parent` was marked last, and the changes since then are much less to write than all
  // rows are. Either would go with `dense_bytes` of weights.
  bool FavorsChanges(CheckpointName parent, uint64_t dense_bytes);
  // By table: how many steps older the rows have grown since the last mark.
  std::vector<uint64_t> Elapsed() const;
  // The pages of a TableSnapshot, which must not outlive this. It has each table's `changes`, or
  // with none all the rows.
  PageSource Snapshot(std::vector<ChangeLog> changes);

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
  // Adds the rows that are on disk to `reads`. If those are delivered just before Apply, it does
  // not wait for the disk.
  void PrepareUpdate(absl::Span<const MergedRows> merged, DiskReads& reads) const;
  absl::Status Apply(absl::Span<const MergedRows> merged, const Update& update);
  // Adds the present values of those rows to a message. Right after Apply they are in memory.
  absl::Status AppendUpdated(absl::Span<const MergedRows> merged, RowRuns& runs, Payload& payload);

 private:
  struct Entry {
    Entry(const v1::TableSpec& spec, const BufferPool& pool, Table::Options options)
        : rows(spec, pool, std::move(options)) {}

    Table rows;
    // The updates in which the table has had a gradient, for Adam's bias correction and the bits of
    // stochastic rounding. Pages carry it, so it goes on counting after a resume or a move.
    uint64_t updates = 0;
    // The steps since the table was made, and the updates since the last of them, with a gradient
    // or not.
    uint64_t steps = 0;
    uint32_t updates_of_step = 0;
    uint64_t steps_at_mark = 0;
  };

  absl::Status CheckOwnBucket(const v1::RowPage& page) const;
  absl::Status Blame(size_t table, const MergedRows& merged, uint64_t step) const;
  // Moves rows to the disk if there is one, and fails if the tables still take too much memory.
  absl::Status KeepBudget(absl::Duration patience);

  const v1::PserverProgram& program_;
  const uint64_t memory_;
  const absl::Duration patience_;
  // Null unless rows may go to disk.
  std::shared_ptr<DiskTier> tier_;
  std::vector<std::shared_ptr<Entry>> tables_;
  std::optional<CheckpointName> marked_;
  uint64_t bytes_at_trim_ = 0;
  RowThreads threads_;
  // Merge's working memory.
  RowUnion union_;
};

}  // namespace gradwire
