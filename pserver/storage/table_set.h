#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "common/plan/page.h"
#include "common/rows/id_set.h"
#include "pserver/storage/table.h"

namespace gradwire {

// One trainer's gradients for the tables that it used, in order of table.
struct RowContribution {
  uint32_t trainer = 0;
  float weight = 1;
  std::vector<Rows> tables;
};

// A step's gradients for one table, which refer to the contributions' memory.
struct MergedRows {
  // The contributions that have this table, in trainer order.
  std::vector<std::pair<uint32_t, Rows>> parts;
  // If there is only one, it needs no copy.
  OwnedRows sum;
  float weight = 1;

  Rows rows() const { return parts.size() == 1 ? parts[0].second : sum.view(); }
};

// Of this much free memory, leaving some for the messages and for other processes.
inline uint64_t DefaultTableMemory(uint64_t free) { return free / 4 * 3; }

// The tables of a pserver or of a local job, and what a step does to them.
class TableSet {
 public:
  // The specs are valid. Tables that come to take more than `memory` bytes are an error.
  TableSet(const TableSpecs& specs, uint64_t memory);

  size_t size() const { return tables_.size(); }
  const Table& operator[](size_t table) const { return tables_[table]; }
  std::vector<v1::TableCount> Count() const;

  absl::Status Assign(const Rows& rows);
  // For a table that there is. An INVALID_ARGUMENT has changed nothing.
  absl::StatusOr<Payload> ReadPage(v1::RowPage& page) const;
  absl::Status WritePage(const v1::RowPage& header, const Payload& payload);
  // The pages of a pserver's buckets as they are now, whatever steps follow. There may be one such
  // source at a time, which must not outlive this, and is for the thread that uses this.
  PageSource Snapshot(Place place);

  // One for each table. The contributions are in trainer order.
  std::vector<MergedRows> Merge(absl::Span<const RowContribution> contributions);
  // One for each bucket of each table. An error names the gradient that is not finite.
  absl::StatusOr<std::vector<double>> SumsOfSquares(absl::Span<const MergedRows> merged,
                                                    uint64_t step) const;

  struct Step {
    const v1::Hyperparameters& hyperparameters;
    // As for RuleFor.
    double sum_of_squares = 0;
    // For errors.
    uint64_t step = 0;
    // How many of the job's steps are done after this one.
    uint64_t steps_done = 0;
  };
  absl::Status Apply(absl::Span<const MergedRows> merged, const Step& step);

 private:
  absl::Status Blame(size_t table, const MergedRows& merged, uint64_t step) const;
  absl::Status CheckMemory() const;

  const uint64_t memory_;
  std::deque<Table> tables_;
  // By table: the updates so far, for Adam's bias correction.
  std::vector<uint64_t> updates_;
  IdSet ids_;
  std::vector<uint32_t> positions_;
};

// What asks for the first page of each of a pserver's buckets, with all that it holds.
std::vector<v1::RowPage> FirstPages(const v1::TableSpec& spec, uint32_t table, Place place);

}  // namespace gradwire
