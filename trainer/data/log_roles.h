// Decides which of a log's columns are the label, the weight, or left out.

#pragma once

#include <set>

#include "trainer/data/field_guess.h"
#include "trainer/data/log_files.h"

namespace gradwire {

// A flag that says what kind of field some columns are.
struct KindFlag {
  FieldKind kind;
  Names DataOptions::*columns;
  const char* flag;
  const char* noun;
};

// In the order of FieldKind.
inline constexpr KindFlag kKindFlags[] = {
    {FieldKind::kIds, &DataOptions::id_columns, "--id_columns", "ids"},
    {FieldKind::kList, &DataOptions::list_columns, "--list_columns", "lists"},
    {FieldKind::kNumber, &DataOptions::number_columns, "--number_columns", "numbers"}};

// What the flags and the model's record say of the columns, by the names that this log gives them.
struct LogRoles {
  bool IsField(const std::string& name) const {
    return name != label && name != weight && !ignored.contains(name);
  }

  // Both may be empty.
  std::string label;
  std::string weight;
  std::set<std::string> ignored;
  std::map<std::string, const KindFlag*> kinds;
};

// `inputs` are those of the model, if there is one. Only labelled data has a label and a weight.
absl::StatusOr<LogRoles> FindRoles(const LogFiles& log, const DataOptions& options,
                                   const v1::DataLayout& layout,
                                   absl::Span<const SampleSpec::Input> inputs, bool labelled);

// This log's spelling of a name that a model has. It is empty if the log has no such column.
std::string Spelling(const std::string& name, const ColumnNames& columns);
// Whether the column has the rows' numbers, as pandas, R and Arrow write them.
bool IsIndex(const std::string& name);

}  // namespace gradwire
