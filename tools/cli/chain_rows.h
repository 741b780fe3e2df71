#pragma once

#include <map>

#include "common/checkpoint/folder.h"
#include "common/rows/rows.h"

namespace gradwire {

// The rows of a chain's last checkpoint, in their saved order. They stay in their files, and one
// bucket at a time is put together from the base and the increments.
class ChainRows {
 public:
  // Call it before the pages of each checkpoint of the chain, from the base on.
  void BeginCheckpoint(const v1::Manifest& manifest);
  void Add(const Page& page);

  // These two follow the last page. The first counts each table's rows.
  absl::StatusOr<std::vector<uint64_t>> Count();
  absl::StatusOr<OwnedRows> Scan(const RowScan& scan);

 private:
  using TableAndBucket = std::pair<uint32_t, uint32_t>;
  struct SavedPage {
    Page page;
    // How many steps after the base the page's table was saved.
    uint64_t steps = 0;
  };

  // Leaves the bucket's rows in `merged_`.
  absl::Status Merge(TableAndBucket bucket);

  std::vector<v1::TableSpec> tables_;
  // By table: the steps from the base to the checkpoint that was begun last.
  std::vector<uint64_t> steps_;
  std::map<TableAndBucket, std::vector<SavedPage>> pages_;
  std::optional<TableAndBucket> merged_bucket_;
  OwnedRows merged_;
};

}  // namespace gradwire
