#pragma once

#include <map>

#include "pserver/storage/table_set.h"

namespace gradwire::pserver {

// The rows that each trainer of a sync job has read for its last step. If that step is done again,
// the tables no longer have them. The trainers may then divide the slices in another way, so the
// rows are found by id, whoever has read them.
class RowHistory {
 public:
  // Keeps a read and returns true, unless it is a repeat or the trainer has made a later one.
  bool Keep(uint32_t trainer, uint64_t request_id, uint64_t step, RowsRead rows);
  // The trainers count their requests anew.
  void BeginView();
  // Replaces the values of `rows` by those that were read for `step`.
  void Restore(uint64_t step, const v1::PserverProgram& program, RowsRead& rows) const;

 private:
  struct Read {
    std::optional<uint64_t> request_id;
    uint64_t step = 0;
    RowsRead rows;
  };

  // By rank.
  std::map<uint32_t, Read> reads_;
};

}  // namespace gradwire::pserver
