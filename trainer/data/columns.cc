#include "trainer/data/columns.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

using Names = std::vector<std::string>;

absl::StatusOr<int64_t> FindColumn(const std::string& wanted, int64_t count, const Names& names) {
  if (std::count(names.begin(), names.end(), wanted) > 1) {
    return Invalid("--label_column=", wanted, ": several columns have that name");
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
  return Invalid("--label_column=", wanted, " is none of its ", Count(count, "column"),
                 ", which are ", names.empty() ? "" : ListSome(names) + ", or ", "0 to ",
                 count - 1);
}

absl::StatusOr<std::vector<int64_t>> FindLabels(int64_t count, const Names& names, int64_t size,
                                                const Names& wanted) {
  std::vector<int64_t> labels;
  for (const std::string& name : wanted) {
    GW_ASSIGN_OR_RETURN(labels.emplace_back(), FindColumn(name, count, names));
  }
  if (!wanted.empty()) {
    if (labels.size() == size_t(size)) return labels;
    return Invalid("--label_column names ", Count(labels.size(), "column"), ", but the loss takes ",
                   size);
  }
  for (const char* usual : {"label", "labels", "target", "class"}) {
    const absl::StatusOr<int64_t> found = FindColumn(usual, count, names);
    if (size == 1 && found.ok()) return std::vector{*found};
  }
  for (int64_t column = count - size; column < count; ++column) labels.push_back(column);
  return labels;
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
                                     const Names& wanted) {
  int64_t features = 0;
  for (const SampleSpec::Input& input : spec.inputs) features += input.size();
  // As pandas and R write the rows' numbers.
  const bool indexed = !names.empty() && (names[0].empty() || names[0] == "Unnamed: 0") &&
                       count != features + (spec.labelled ? spec.label_size() : 0);
  const int64_t extra = count - indexed - features;
  if (extra != spec.label_size() && (extra != 0 || spec.labelled)) {
    return Invalid("it has ", Count(count - indexed, "column"), ", but the model takes ",
                   Count(features, "value"), " and ", Count(spec.label_size(), "label"));
  }
  Columns columns;
  columns.spec_ = spec;
  columns.names_ = names;
  columns.cells_.resize(count);
  if (indexed) columns.cells_[0].input = kIgnored;
  if (extra > 0) {
    GW_ASSIGN_OR_RETURN(const auto labels, FindLabels(count, names, extra, wanted));
    for (int64_t i = 0; i < extra; ++i) {
      Cell& cell = columns.cells_[labels[i]];
      if (cell.input != 0) return Invalid("--label_column repeats a column, or names the index");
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

absl::StatusOr<Source> BindTable(const Array& table, const SampleSpec& spec, const Names& labels) {
  absl::StatusOr<Columns> columns = Columns::Map(table.shape[1], {}, spec, labels);
  if (!columns.ok()) return Annotate(columns.status(), table.origin);
  return Materialize(Table(table, *std::move(columns)), spec, table.rows());
}

}  // namespace gradwire
