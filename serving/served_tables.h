#pragma once

#include <deque>

#include "common/rows/row_page.h"
#include "common/rows/rows.h"
#include "pserver/storage/record_map.h"

namespace gradwire {

// The rows of a served model's tables, without their optimizer's state. Several threads may read at
// once, while none writes.
class ServedTables {
 public:
  // With an `expire_after`, a row goes when that many steps have passed without its id.
  void AddTable(size_t width, uint64_t expire_after);

  // Makes a table's rows older.
  void Advance(uint32_t table, uint64_t steps) { tables_[table].steps += steps; }
  void EraseBucket(uint32_t table, uint32_t bucket) { tables_[table].rows.EraseBucket(bucket); }
  // Writes the rows of a checkpoint's page, and erases its removed ids.
  absl::Status Write(const RowPage& page);
  // The same for rows that never expire.
  absl::Status Write(const Rows& rows);

  // An id that has no row reads as zeros.
  void Read(const RowQuery& query) const;
  // The ids that have rows, in no particular order.
  std::vector<uint64_t> Ids(uint32_t table) const;

  size_t width(uint32_t table) const { return tables_[table].width; }
  // These two are for all tables together. Expired rows count until training has swept them away.
  uint64_t CountRows() const;
  uint64_t CountBytes() const;

 private:
  struct Table {
    bool IsAlive(const float* record) const;

    size_t width = 0;
    uint64_t expire_after = 0;
    // A record has the row's values. If rows expire, the step at which it does follows them.
    RecordMap rows;
    uint64_t steps = 0;
  };

  // The ids' values lie `stride` floats apart. `ages` are needed only if the rows expire.
  static absl::Status Write(Table& table, absl::Span<const uint64_t> ids, const float* values,
                            size_t stride, absl::Span<const uint64_t> ages);

  BufferPool pool_;
  std::deque<Table> tables_;
};

}  // namespace gradwire
