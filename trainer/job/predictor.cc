#include "trainer/job/predictor.h"

#include <algorithm>
#include <cmath>

#include "common/base/file.h"
#include "trainer/data/log.h"
#include "trainer/job/device.h"
#include "trainer/job/tally.h"

namespace gradwire {

absl::StatusOr<std::unique_ptr<Predictor>> Predictor::Open(const JobOptions& options,
                                                           Workload::Purpose purpose) {
  auto predictor = std::make_unique<Predictor>();
  GW_RETURN_IF_ERROR(predictor->workload_.Open(options, purpose));
  GW_RETURN_IF_ERROR(predictor->Prepare(options, predictor->workload_.SavedRowReader()));
  return predictor;
}

absl::StatusOr<std::unique_ptr<Predictor>> Predictor::ForScoring(v1::Program program, int threads,
                                                                 ReadRows read_rows) {
  auto predictor = std::make_unique<Predictor>();
  Workload& workload = predictor->workload_;
  if (program.has_data_layout()) workload.reading = {Reading::kRecorded, program.data_layout()};
  // A frozen table would need rows of its own.
  for (v1::Table& table : *program.mutable_tables()) table.clear_frozen();
  workload.program = std::move(program);
  const JobOptions options{.device = "cpu", .threads = threads};
  GW_RETURN_IF_ERROR(workload.Open(options, Workload::kScoring));
  GW_RETURN_IF_ERROR(predictor->Prepare(options, std::move(read_rows)));
  return predictor;
}

absl::Status Predictor::Prepare(const JobOptions& options, ReadRows read_rows) {
  const int64_t batch_size =
      std::min(options.batch_size, workload_.data ? workload_.data->size() : INT64_MAX);
  GW_ASSIGN_OR_RETURN(OpenedDevice device, OpenDevice(options, 0));
  device_name_ = device.name;
  backend_ = std::move(device.backend);
  GW_ASSIGN_OR_RETURN(
      executor_,
      workload_.Load(*backend_, {.max_rows = batch_size, .read_rows = std::move(read_rows)},
                     options.seed, true));
  inference_ = std::make_unique<Inference>(
      Inference::Setup{*executor_, workload_.spec, present_, batch_size});
  return absl::OkStatus();
}

absl::Status Predictor::ForEachBatch(const DataSource& rows, const Inference::Visit& visit) {
  present_.rows = &rows;
  absl::Status status = inference_->ForEachBatch(visit);
  // Only data and saved tables are read where they lie in their files.
  if (workload_.data || !workload_.tables.empty()) status.Update(CheckMappedFiles());
  return status;
}

absl::Status Predictor::ForEachBatch(const Inference::Visit& visit) {
  return ForEachBatch(*workload_.data, visit);
}

Names Predictor::NeededColumns() const {
  Names needed;
  for (const SampleSpec::Input& input : workload_.spec.inputs) {
    if (NeedsColumn(workload_.reading.layout, input.name)) needed.push_back(input.name);
  }
  return needed;
}

absl::StatusOr<std::vector<float>> Predictor::Score(const DataSource& rows) {
  std::vector<float> outputs;
  GW_RETURN_IF_ERROR(ForEachBatch(rows, [&](const Batch&, const Executor::Result& result) {
    outputs.insert(outputs.end(), result.output.begin(), result.output.end());
    return absl::OkStatus();
  }));
  return outputs;
}

void Predictor::SetParameters(absl::Span<const std::vector<float>> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    GW_CHECK(values[i].size() == executor_->parameter(i).size());
    std::ranges::copy(values[i], executor_->parameter(i).begin());
  }
  executor_->AllParametersChanged();
}

bool HasClasses(const SampleSpec& spec) {
  return spec.label == SampleSpec::kClass
             ? spec.outputs > 1
             : spec.label == SampleSpec::kProbabilities && spec.outputs == 1;
}

int64_t ClassOf(absl::Span<const float> outputs) {
  return outputs.size() == 1 ? outputs[0] > 0 : PredictedClass(outputs);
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
