#include "pserver/core/row_history.h"

#include <algorithm>

#include "absl/functional/function_ref.h"

namespace gradwire::pserver {
namespace {

using TableAndId = std::pair<uint32_t, uint64_t>;

void ForEachRow(const RowsRead& read, const v1::PserverProgram& program,
                absl::FunctionRef<void(TableAndId, absl::Span<float>)> visit) {
  float* row = read.values->data();
  for (const OwnedRows& rows : read.asked) {
    const size_t width = program.tables(rows.table).width();
    for (const uint64_t id : rows.ids)
      visit({rows.table, id}, {std::exchange(row, row + width), width});
  }
}

}  // namespace

bool RowHistory::Keep(uint32_t trainer, uint64_t request_id, uint64_t step, RowsRead rows) {
  Read& read = reads_[trainer];
  if (read.request_id >= request_id) return false;
  read = {request_id, step, std::move(rows)};
  return true;
}

void RowHistory::BeginView() {
  for (auto& [trainer, read] : reads_) read.request_id.reset();
}

void RowHistory::Restore(uint64_t step, const v1::PserverProgram& program, RowsRead& rows) const {
  std::map<TableAndId, float*> wanted;
  ForEachRow(rows, program,
             [&](TableAndId id, absl::Span<float> row) { wanted.emplace(id, row.data()); });
  for (const auto& [trainer, read] : reads_) {
    if (read.step != step) continue;
    ForEachRow(read.rows, program, [&](TableAndId id, absl::Span<float> row) {
      if (const auto found = wanted.find(id); found != wanted.end())
        std::ranges::copy(row, found->second);
    });
  }
}

}  // namespace gradwire::pserver
