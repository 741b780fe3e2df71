#include "tools/cli/prediction_writer.h"

#include <algorithm>

#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/job/job_spec.h"
#include "trainer/data/csv_cells.h"
#include "trainer/job/predictor.h"

namespace gradwire {
namespace {

std::string LabelOf(absl::Span<const float> outputs, const v1::DataLayout& layout) {
  const int64_t index = ClassOf(outputs);
  return index < layout.class_labels_size() ? FormatFloat(layout.class_labels(index))
                                            : absl::StrCat(index);
}

std::string NpyHeader(int64_t rows, int64_t columns) {
  constexpr char kLength = 118;
  std::string text = absl::StrCat("{'descr': '<f4', 'fortran_order': False, 'shape': (", rows, ", ",
                                  columns, "), }");
  text.resize(kLength - 1, ' ');
  return absl::StrCat("\x93NUMPY", std::string({1, 0, kLength, 0}), text, "\n");
}

}  // namespace

absl::StatusOr<PredictionWriter> PredictionWriter::Create(const Workload& workload,
                                                          const PredictionOptions& options) {
  PredictionWriter writer(workload, options);
  if (options.probabilities && workload.spec.label == SampleSpec::kNumbers)
    return Invalid("--probabilities: a model whose loss is mse has none");
  if (options.keep_columns.empty()) return writer;
  auto kept = workload.dataset.Keep(options.keep_columns, workload.reading.layout);
  if (!kept.ok()) return Annotate(kept.status(), "--keep_columns");
  writer.kept_ = *std::move(kept);
  if (writer.kept_->rows() != workload.data->size()) {
    return Invalid("--keep_columns: as a table the data has ", Count(writer.kept_->rows(), "row"),
                   ", but the model reads ", workload.data->size(),
                   "; see --header and --separator");
  }
  return writer;
}

Names PredictionWriter::OwnColumns() const {
  const SampleSpec& spec = workload_->spec;
  Names names;
  if (HasClasses(spec)) names.emplace_back("class");
  for (int64_t i = 0; i < spec.outputs; ++i) names.push_back(absl::StrCat("output_", i));
  for (int64_t i = 0; options_.probabilities && i < spec.outputs; ++i)
    names.push_back(spec.outputs == 1 ? "probability" : absl::StrCat("probability_", i));
  return names;
}

std::string PredictionWriter::Header() const {
  if (options_.npy) return NpyHeader(workload_->data->size(), workload_->spec.outputs);
  const Names own = OwnColumns();
  std::string text;
  for (const std::string& name : kept_ ? kept_->names() : Names()) {
    const bool taken = std::ranges::count(own, name) > 0;
    absl::StrAppend(&text, QuoteCell(taken ? "input_" + name : name), ",");
  }
  for (const std::string& name : own) absl::StrAppend(&text, name, ",");
  text.back() = '\n';
  return text;
}

absl::StatusOr<std::string> PredictionWriter::Rows(absl::Span<const float> outputs) {
  const SampleSpec& spec = workload_->spec;
  std::vector<float> probabilities;
  if (options_.probabilities) {
    probabilities.assign(outputs.begin(), outputs.end());
    ToProbabilities(spec, absl::MakeSpan(probabilities));
  }
  if (options_.npy) return std::string(AsBytes(options_.probabilities ? probabilities : outputs));
  std::string text;
  for (size_t first = 0; first < outputs.size(); first += spec.outputs) {
    const absl::Span<const float> row = outputs.subspan(first, spec.outputs);
    if (kept_) GW_RETURN_IF_ERROR(kept_->AppendNext(text));
    if (HasClasses(spec)) absl::StrAppend(&text, LabelOf(row, workload_->reading.layout), ",");
    for (const float value : row) absl::StrAppend(&text, FormatFloat(value), ",");
    for (size_t i = 0; options_.probabilities && i < row.size(); ++i)
      absl::StrAppend(&text, FormatFloat(probabilities[first + i]), ",");
    text.back() = '\n';
  }
  return text;
}

}  // namespace gradwire
