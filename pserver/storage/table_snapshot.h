#pragma once

#include <bitset>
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
    // Those that the partition holds.
    std::bitset<kBuckets> buckets;
    // If set, the snapshot has only these changes.
    std::optional<ChangeLog> changes;
  };

  explicit TableSnapshot(std::vector<Source> sources);
  TableSnapshot(const TableSnapshot&) = delete;
  ~TableSnapshot();

  // Gives a TablePage for each table, and then the pages of rows, by table and then by stripe. Such
  // a page has a part of one bucket or several whole ones, which ForEachBucket takes apart.
  absl::StatusOr<std::optional<Page>> Next();

 private:
  Page TablePage(uint32_t table) const;
  // Moves on to the stripe's candidates, or else to the next stripe's rows, and lists their ids.
  absl::Status ListNextIds();
  Page ReadNextIds();

  std::vector<Source> sources_;
  uint32_t table_pages_ = 0;
  // What is being read: the header of its pages, its buckets, and its ids in their saved order.
  v1::RowPage header_;
  Range buckets_;
  RawVector<uint64_t> ids_;
  size_t ids_read_ = 0;
};

// Calls `visit` with what a complete page of a snapshot has of each bucket, as a page that can be
// stored. It passes other pages on as they are.
absl::Status ForEachBucket(const Page& page, absl::FunctionRef<absl::Status(const Page&)> visit);

}  // namespace gradwire
