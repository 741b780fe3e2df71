#pragma once

#include "trainer/data/column_roles.h"

namespace gradwire {

// Judges by a table's values whether the column that its position makes the label really is that.
class LabelEvidence {
 public:
  // Both must outlive it.
  LabelEvidence(const ColumnRoles& roles, const SampleSpec& spec)
      : roles_(roles), spec_(spec), columns_(roles.count) {}

  // Takes the numbers of a sample of the rows.
  void Add(int64_t column, double value);
  // Fails if another column could just as well be the label.
  absl::Status Check() const;

 private:
  struct Column {
    bool varies() const { return distinct.size() > 1; }

    // Its first few different values.
    std::vector<double> distinct;
    bool whole = true;
    // The loss would take each of its values as a label.
    bool valid = true;
  };

  // Returns a column that looks as much like the label as the last one does.
  std::optional<int64_t> FindRival() const;

  const ColumnRoles& roles_;
  const SampleSpec& spec_;
  std::vector<Column> columns_;
};

}  // namespace gradwire
