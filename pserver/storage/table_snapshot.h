#pragma once

#include <optional>

#include "common/plan/page.h"
#include "pserver/storage/table.h"

namespace gradwire {

// A page with its header and payload. If rows are still on disk, it gets a `fill` that reads them.
Page ToPage(RowPage rows, DiskReads reads);

// The pages of a partition's tables as they are now, whatever steps follow. A table may have one
// such snapshot at a time. It is for the thread that uses the tables.
class TableSnapshot {
 public:
  struct Source {
    // It must outlive the snapshot.
    Table& table;
    uint64_t updates = 0;
    // The partition's, in order.
    std::vector<uint32_t> buckets;
    // If set, the snapshot has only these changes.
    std::optional<ChangeLog> changes;
  };

  explicit TableSnapshot(std::vector<Source> sources);
  TableSnapshot(const TableSnapshot&) = delete;
  ~TableSnapshot();

  // Gives a TablePage for each table, and then the pages of rows that are not empty. Those go by
  // table and then by bucket, and a bucket's rows come before its candidates.
  absl::StatusOr<std::optional<Page>> Next();

 private:
  Page TablePage(uint32_t table) const;
  // Reads the page at the present position, and moves on.
  RowPage ReadRows(DiskReads& reads);

  std::vector<Source> sources_;
  uint32_t table_pages_ = 0;
  // The position of the next page of rows. The bucket is an index into the source's.
  uint32_t table_ = 0;
  size_t bucket_ = 0;
  bool candidates_ = false;
  uint64_t first_ = 0;
};

}  // namespace gradwire
