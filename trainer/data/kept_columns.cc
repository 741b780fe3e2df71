#include "trainer/data/kept_columns.h"

#include "common/base/report.h"
#include "trainer/data/csv_cells.h"

namespace gradwire {

absl::StatusOr<std::unique_ptr<KeptColumns>> KeptColumns::Open(std::shared_ptr<const LogFiles> log,
                                                               const Names& wanted) {
  auto kept = std::make_unique<KeptColumns>(std::move(log));
  const LogFiles& files = *kept->log_;
  for (const std::string& name : wanted)
    kept->names_.push_back(files.all_columns().Resolve(name).value_or(name));
  for (const std::string& path : files.files.paths()) {
    const ColumnNames& columns = files.columns(kept->positions_.size());
    std::vector<size_t>& positions = kept->positions_.emplace_back();
    if (columns.all().empty()) continue;
    for (const std::string& name : kept->names_) {
      GW_ASSIGN_OR_RETURN(const std::optional<size_t> position, columns.Find(name));
      if (!position) {
        return Invalid(path, " has no column '", Printable(name), "', but only ",
                       ListSome(columns.all()));
      }
      positions.push_back(*position);
    }
  }
  return kept;
}

absl::Status KeptColumns::AppendNext(std::string& text) {
  GW_ASSIGN_OR_RETURN(const Line row, NextRow(*log_, files_));
  GW_ASSIGN_OR_RETURN(const Cells cells, log_->Split(row));
  for (const size_t position : positions_[row.file])
    absl::StrAppend(&text, QuoteCell(cells[position]), ",");
  return absl::OkStatus();
}

}  // namespace gradwire
