// Puts the cells of a table's row into a sample.

#pragma once

#include <optional>

#include "trainer/data/array_source.h"
#include "trainer/data/column_roles.h"

namespace gradwire {

class Columns {
 public:
  Columns(ColumnRoles roles, SampleSpec spec);

  const ColumnRoles& roles() const { return roles_; }
  bool Ignores(size_t column) const { return cells_[column].input == kIgnored; }
  bool HoldsIds(size_t column) const { return cells_[column].ids; }
  // Nothing unless the column holds ids and the text is exactly one.
  std::optional<int64_t> ParseId(size_t column, absl::string_view text) const {
    return HoldsIds(column) ? spec_.inputs[cells_[column].input].ParseId(text) : std::nullopt;
  }
  // Checks a value, and puts it where its column belongs.
  absl::Status Put(size_t column, double value, Sample& sample) const;
  void PutId(size_t column, int64_t id, Sample& sample) const {
    sample.ids[cells_[column].input][cells_[column].offset] = id;
  }

 private:
  static constexpr int kLabel = -1, kIgnored = -2;

  struct Cell {
    int input = kIgnored;
    bool ids = false;
    int64_t offset = 0;
  };

  const ColumnRoles roles_;
  const SampleSpec spec_;
  std::vector<Cell> cells_;
};

// An array of two axes as a table.
absl::StatusOr<Source> BindTable(const Array& table, const SampleSpec& spec,
                                 const DataOptions& options, Reading& reading);

}  // namespace gradwire
