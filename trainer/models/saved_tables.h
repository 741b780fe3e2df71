// Tables in a saved model, whose rows are in order of bucket and then of id.

#pragma once

#include "common/rows/pages.h"
#include "common/tensor/safetensors.h"
#include "proto/program.pb.h"

namespace gradwire {

// Where the rows to be saved come from. They must not change meanwhile.
struct TableSource {
  // By table.
  std::vector<uint64_t> rows;
  ScanRows scan;
};

// Each holds only a page of rows at a time. `source` must outlive them.
std::map<std::string, StreamedTable> StreamTables(const v1::Program& program,
                                                  const TableSource& source);

// As JSON: how a program with tables gets its inputs from raw rows.
std::string DescribeFeatures(const v1::Program& program);

// Sorts a table that came from elsewhere, and refuses repeated ids.
absl::Status PutInOrder(SavedTable& table);

// Row i gets the id i.
SavedTable TableOfMatrix(int64_t width, std::vector<float> values);

bool HasSavedRow(const SavedTable& table, uint64_t id);
// Zeros for an id that it lacks.
void ReadSavedRows(const SavedTable& table, absl::Span<const uint64_t> ids, float* values);

}  // namespace gradwire
