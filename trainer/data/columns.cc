#include "trainer/data/columns.h"

#include "trainer/data/label_evidence.h"

namespace gradwire {
namespace {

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

Columns::Columns(ColumnRoles roles, SampleSpec spec)
    : roles_(std::move(roles)), spec_(std::move(spec)), cells_(roles_.count) {
  for (int64_t i = 0; spec_.labelled && i < std::ssize(roles_.labels); ++i)
    cells_[roles_.labels[i]] = {kLabel, false, i};
  auto column = roles_.values.begin();
  for (int input = 0; input < std::ssize(spec_.inputs); ++input) {
    for (int64_t i = 0; i < spec_.inputs[input].size(); ++i)
      cells_[*column++] = {input, spec_.inputs[input].ids, i};
  }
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

absl::StatusOr<Source> BindTable(const Array& table, const SampleSpec& spec,
                                 const DataOptions& options, Reading& reading) {
  GW_ASSIGN_OR_RETURN(const auto known, ColumnRoles::Of(reading.layout, spec));
  const int64_t count = table.shape[1];
  const absl::StatusOr<ColumnRoles> roles =
      MatchColumns({count}, spec, options, reading.history, known);
  if (!roles.ok()) return Annotate(roles.status(), table.origin);
  LabelEvidence evidence(*roles, spec);
  for (int64_t i = 0; roles->basis != ColumnRoles::kName && i < table.rows() * count; ++i)
    evidence.Add(i % count, table.At(i));
  GW_RETURN_IF_ERROR(Annotate(evidence.Check(), table.origin));
  roles->RecordIn(reading.layout);
  return Materialize(Table(table, Columns(*roles, spec)), spec, table.rows());
}

}  // namespace gradwire
