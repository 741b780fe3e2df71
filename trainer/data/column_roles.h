// Decides which of a table's columns hold the labels, and which fill the model's inputs.

#pragma once

#include "common/base/status.h"
#include "trainer/data/data_options.h"
#include "trainer/data/sample_spec.h"

namespace gradwire {

// Whether a column of this name is the label, unless a flag or the model says otherwise.
bool IsLabelName(absl::string_view name);

struct ColumnRoles {
  using Positions = std::vector<int64_t>;
  // What says that `labels` are the labels.
  enum Basis { kName, kModelsRecord, kGuess };

  // The roles in the model's training data. Nothing if that was no table.
  static absl::StatusOr<std::optional<ColumnRoles>> Of(const v1::DataLayout& layout,
                                                       const SampleSpec& spec);
  // Unless that would replace a header's names by none.
  void RecordIn(v1::DataLayout& layout) const;

  // "column 3 ('age')", counting from 1.
  std::string Describe(int64_t column) const;

  int64_t count = 0;
  // Empty if the table has no header.
  Names names;
  // The column of each value of the model's inputs, one input after another.
  Positions values;
  // May be empty if the data needs no labels. All other columns are ignored.
  Positions labels;
  Basis basis = kName;
};

struct TableShape {
  int64_t columns = 0;
  // Empty if the table has no header.
  Names names;
};

// With `known` roles, columns go by their names if both tables have a header, and otherwise by the
// known positions. With none, the flags and the header decide. The caller has to check a label
// whose basis is not kName against the table's values.
absl::StatusOr<ColumnRoles> MatchColumns(const TableShape& table, const SampleSpec& spec,
                                         const DataOptions& options, Reading::History history,
                                         const std::optional<ColumnRoles>& known);

}  // namespace gradwire
