#include "trainer/data/columns.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/base/report.h"
#include "trainer/data/dialect.h"

namespace gradwire {
namespace {

using Names = std::vector<std::string>;
using Indices = std::vector<int64_t>;

absl::StatusOr<int64_t> FindColumn(const std::string& wanted, int64_t count, const Names& names) {
  if (std::count(names.begin(), names.end(), wanted) > 1) {
    return Invalid("several columns are named '", wanted, "'");
  }
  auto named = std::find(names.begin(), names.end(), wanted);
  if (named == names.end()) {
    named = std::find_if(names.begin(), names.end(),
                         [&](auto& name) { return absl::EqualsIgnoreCase(name, wanted); });
  }
  if (named != names.end()) return named - names.begin();
  int64_t index = 0;
  if (absl::SimpleAtoi(wanted, &index) && index >= -count && index < count) {
    return index < 0 ? index + count : index;
  }
  return Invalid("'", wanted, "' is none of its ", Count(count, "column"), ", which are ",
                 names.empty() ? "" : ListSome(names) + ", or ", "0 to ", count - 1);
}

absl::StatusOr<Indices> FindColumns(absl::string_view flag, const Names& wanted, int64_t count,
                                    const Names& names) {
  Indices columns;
  for (const std::string& name : wanted) {
    const absl::StatusOr<int64_t> column = FindColumn(name, count, names);
    if (!column.ok()) return Annotate(column.status(), flag);
    columns.push_back(*column);
  }
  return columns;
}

// Among the columns that are `kept`. None if nothing says which.
absl::StatusOr<Indices> FindLabels(const Names& wanted, int64_t count, const Names& names,
                                   const Indices& kept, int64_t size) {
  GW_ASSIGN_OR_RETURN(Indices labels, FindColumns("--label_column", wanted, count, names));
  if (labels.size() == size_t(size)) return labels;
  if (!labels.empty()) {
    return Invalid("--label_column names ", Count(labels.size(), "column"), ", but the loss takes ",
                   size);
  }
  for (const char* usual : kLabelNames) {
    const int64_t found = FindColumn(usual, count, names).value_or(-1);
    if (size == 1 && std::count(kept.begin(), kept.end(), found) > 0) return Indices{found};
  }
  return Indices();
}

class Table : public DataSource {
 public:
  Table(const Array& array, Columns columns) : array_(array), columns_(std::move(columns)) {}

  int64_t size() const override { return array_.rows(); }

  absl::Status Read(int64_t row, Sample& sample) const override {
    for (int64_t column = 0; column < array_.shape[1]; ++column) {
      const int64_t index = row * array_.shape[1] + column;
      if (columns_.HoldsIds(column) && array_.type.kind != 'f') {
        int64_t id = 0;
        array_.ToIds(index, {&id, 1});
        columns_.PutId(column, id, sample);
      } else if (const absl::Status put = columns_.Put(column, array_.At(index), sample);
                 !put.ok()) {
        return Annotate(put, absl::StrCat(array_.origin, ": element [", row, ", ", column, "]"));
      }
    }
    return absl::OkStatus();
  }

 private:
  const Array& array_;
  const Columns columns_;
};

}  // namespace

absl::StatusOr<Columns> Columns::Map(int64_t count, const Names& names, const SampleSpec& spec,
                                     const DataOptions& options) {
  int64_t features = 0;
  for (const SampleSpec::Input& input : spec.inputs) features += input.size();
  Columns columns;
  columns.spec_ = spec;
  columns.names_ = names;
  columns.cells_.resize(count);
  GW_ASSIGN_OR_RETURN(Indices ignored,
                      FindColumns("--ignore_columns", options.ignore_columns, count, names));
  // As pandas and R write the rows' numbers.
  if (!names.empty() && (names[0].empty() || names[0] == "Unnamed: 0")) ignored.push_back(0);
  for (const int64_t column : ignored) columns.cells_[column].input = kIgnored;
  Indices kept;
  for (int64_t column = 0; column < count; ++column) {
    if (!columns.Ignores(column)) kept.push_back(column);
  }
  const int64_t extra = kept.size() - features;
  if (extra != spec.label_size() && (extra != 0 || spec.labelled)) {
    return Invalid("it has ", Count(kept.size(), "column"),
                   ignored.empty() ? "" : " that are not ignored", ", but the model takes ",
                   Count(features, "value"), " and ", Count(spec.label_size(), "label"),
                   extra > spec.label_size() ? "; see --ignore_columns" : "");
  }
  if (extra > 0) {
    GW_ASSIGN_OR_RETURN(Indices labels,
                        FindLabels(options.label_column, count, names, kept, extra));
    if (labels.empty() && !spec.labelled && !names.empty()) {
      return Invalid(
          "it has ", Count(extra, "column"),
          " more than the model takes; say which with --ignore_columns or --label_column");
    }
    if (labels.empty()) {
      labels.assign(kept.end() - extra, kept.end());
      columns.guessed_ = labels[0];
    }
    for (int64_t i = 0; i < extra; ++i) {
      Cell& cell = columns.cells_[labels[i]];
      if (cell.input != 0)
        return Invalid("--label_column repeats a column, or names an ignored one");
      cell = {spec.labelled ? kLabel : kIgnored, false, i};
    }
  }
  Cell next;
  for (Cell& cell : columns.cells_) {
    if (cell.input != 0) continue;
    next.ids = spec.inputs[next.input].ids;
    cell = next;
    if (++next.offset == spec.inputs[next.input].size()) next = {next.input + 1};
  }
  return columns;
}

absl::Status Columns::Put(size_t column, double value, Sample& sample) const {
  const Cell& cell = cells_[column];
  if (cell.input == kLabel) {
    GW_RETURN_IF_ERROR(spec_.CheckLabel(value));
    if (spec_.label == SampleSpec::kClass) {
      sample.label = value;
    } else {
      sample.target[cell.offset] = value;
    }
  } else if (cell.ids) {
    GW_RETURN_IF_ERROR(SampleSpec::CheckId(value));
    PutId(column, value, sample);
  } else if (cell.input != kIgnored) {
    GW_RETURN_IF_ERROR(SampleSpec::CheckFloat(value));
    sample.inputs[cell.input][cell.offset] = value;
  }
  return absl::OkStatus();
}

std::string Columns::Describe(size_t column) const {
  return absl::StrCat("column ", column + 1,
                      names_.empty() ? "" : " ('" + Printable(names_[column]) + "')");
}

absl::StatusOr<Source> BindTable(const Array& table, const SampleSpec& spec,
                                 const DataOptions& options) {
  absl::StatusOr<Columns> columns = Columns::Map(table.shape[1], {}, spec, options);
  if (!columns.ok()) return Annotate(columns.status(), table.origin);
  return Materialize(Table(table, *std::move(columns)), spec, table.rows());
}

}  // namespace gradwire
