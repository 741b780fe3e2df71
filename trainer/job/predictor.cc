#include "trainer/job/predictor.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "common/base/file.h"
#include "trainer/data/log.h"
#include "trainer/job/device.h"

namespace gradwire {
namespace {

class CellSource : public DataSource {
 public:
  // `columns` must outlive it.
  CellSource(const std::vector<std::vector<std::string>>& columns, int64_t rows, RowEncoder encoder)
      : columns_(columns), rows_(rows), encoder_(std::move(encoder)) {}

  int64_t size() const override { return rows_; }

  absl::Status Read(int64_t row, Sample& sample) const override {
    std::vector<absl::string_view> cells;
    cells.reserve(columns_.size());
    for (const std::vector<std::string>& column : columns_)
      cells.push_back(column.empty() ? "" : absl::StripAsciiWhitespace(column[row]));
    return encoder_.Encode(cells, sample);
  }

 private:
  const std::vector<std::vector<std::string>>& columns_;
  const int64_t rows_;
  const RowEncoder encoder_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Predictor>> Predictor::Open(const JobOptions& options,
                                                           Workload::Purpose purpose) {
  auto predictor = std::make_unique<Predictor>();
  Workload& workload = predictor->workload_;
  GW_RETURN_IF_ERROR(workload.Open(options, purpose));
  predictor->batch_size_ =
      std::min(options.batch_size, workload.data ? workload.data->size() : INT64_MAX);
  GW_ASSIGN_OR_RETURN(OpenedDevice device, OpenDevice(options, 0));
  predictor->device_name_ = device.name;
  predictor->backend_ = std::move(device.backend);
  GW_ASSIGN_OR_RETURN(predictor->executor_, workload.Load(*predictor->backend_,
                                                          {.max_rows = predictor->batch_size_,
                                                           .read_rows = workload.SavedRowReader()},
                                                          options.seed, true));
  return predictor;
}

absl::Status Predictor::ForEachBatch(const DataSource& data, const Inference::Visit& visit) {
  absl::Status status =
      Inference({*executor_, workload_.spec, data, std::min(batch_size_, data.size())})
          .ForEachBatch(visit);
  status.Update(CheckMappedFiles());
  return status;
}

Names Predictor::NeededColumns() const {
  Names needed;
  for (const SampleSpec::Input& input : workload_.spec.inputs) {
    if (NeedsColumn(workload_.reading.layout, input.name)) needed.push_back(input.name);
  }
  return needed;
}

absl::StatusOr<std::vector<float>> Predictor::Score(
    const std::vector<std::vector<std::string>>& columns, int64_t rows) {
  const SampleSpec& spec = workload_.spec;
  GW_CHECK(columns.size() == spec.inputs.size());
  RowEncoder::Columns positions;
  for (const std::vector<std::string>& column : columns) {
    GW_CHECK(column.empty() || std::ssize(column) == rows);
    const size_t index = positions.inputs.size();
    const bool ignored =
        std::ranges::count(workload_.reading.layout.ignored_names(), spec.inputs[index].name) > 0;
    positions.inputs.push_back(ignored ? std::nullopt : std::optional(index));
  }
  const std::string& format = workload_.program.format();
  const RowEncoder::Ids ids = format == kCsv      ? RowEncoder::kHashed
                              : format == kCriteo ? RowEncoder::kHexadecimal
                                                  : RowEncoder::kDecimal;
  std::vector<float> outputs;
  if (rows == 0) return outputs;
  const CellSource source(columns, rows, RowEncoder(spec, std::move(positions), '.', ids));
  GW_RETURN_IF_ERROR(ForEachBatch(source, [&](const Batch&, const Executor::Result& result) {
    outputs.insert(outputs.end(), result.output.begin(), result.output.end());
    return absl::OkStatus();
  }));
  return outputs;
}

void ToProbabilities(const SampleSpec& spec, absl::Span<float> outputs) {
  if (spec.label == SampleSpec::kProbabilities) {
    for (float& value : outputs) value = 1 / (1 + std::exp(-double{value}));
    return;
  }
  for (; !outputs.empty(); outputs.remove_prefix(spec.outputs)) {
    const absl::Span<float> row = outputs.first(spec.outputs);
    const double largest = std::ranges::max(row);
    double sum = 0;
    for (const float value : row) sum += std::exp(value - largest);
    for (float& value : row) value = std::exp(value - largest) / sum;
  }
}

}  // namespace gradwire
