#include <unistd.h>

#include "absl/strings/match.h"
#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "tools/cli/commands.h"
#include "trainer/job/device.h"
#include "trainer/job/evaluation.h"
#include "trainer/job/job_flags.h"
#include "trainer/job/output_paths.h"
#include "trainer/job/workload.h"

namespace gradwire {
namespace {

constexpr char kEvalUsage[] = R"(Usage: gradwire eval --model=SAVED --data=DATA

Prints one line of JSON with the mean loss, the accuracy and, for two classes, the AUC. SAVED is a
file that --save wrote, or any ONNX file; other models need --init_from. Of a folder, the test files
are read.)";

constexpr char kPredictUsage[] =
    R"(Usage: gradwire predict --model=SAVED --data=DATA [--output=FILE]

Writes the model's outputs for each row, in order, as CSV. With cross_entropy or bce_with_logits and
one output, the first column is the predicted class. The data needs no labels.)";

absl::Status Validate(const JobOptions& job, const std::string& output = "") {
  GW_RETURN_IF_ERROR(ValidateJobOptions(job, {}));
  GW_RETURN_IF_ERROR(ValidateOutputPaths(job, {.outputs = {{"output", output}}}));
  if (HoldsWeights(job.model) || !job.init_from.empty()) return absl::OkStatus();
  return Invalid("--model=", job.model,
                 " has no trained weights; give a saved model, or --init_from");
}

// Calls `use` with the loaded model on the data.
absl::Status Infer(
    JobOptions job, Workload::Purpose purpose,
    const std::function<absl::Status(const Inference&, const v1::DataLayout&)>& use) {
  if (!job.threads) job.threads = DefaultThreads(1);
  Workload workload;
  GW_RETURN_IF_ERROR(workload.Open(job, purpose));
  for (const std::string& note : workload.notes) Log("note: " + note);
  const int64_t rows = std::min(job.batch_size, workload.data->size());
  GW_ASSIGN_OR_RETURN(const OpenedDevice device, OpenDevice(job, 0));
  Log("device: " + device.name);
  GW_ASSIGN_OR_RETURN(
      const auto executor,
      workload.Load(*device.backend, {.max_rows = rows, .read_rows = workload.SavedRowReader()},
                    job.seed, true));
  return use({*executor, workload.spec, *workload.data, rows}, workload.to_save.data_layout());
}

bool HasClasses(const SampleSpec& spec) {
  return spec.label == SampleSpec::kClass
             ? spec.outputs > 1
             : spec.label == SampleSpec::kProbabilities && spec.outputs == 1;
}

std::string CsvHeader(const SampleSpec& spec) {
  std::string text = HasClasses(spec) ? "class," : "";
  for (int64_t i = 0; i < spec.outputs; ++i) absl::StrAppend(&text, "output_", i, ",");
  text.back() = '\n';
  return text;
}

std::string CsvRows(const SampleSpec& spec, const v1::DataLayout& layout,
                    absl::Span<const float> values) {
  std::string text;
  for (; !values.empty(); values.remove_prefix(spec.outputs)) {
    const absl::Span<const float> row = values.first(spec.outputs);
    if (HasClasses(spec)) {
      const int64_t index = row.size() == 1 ? row[0] > 0 : PredictedClass(row);
      absl::StrAppend(&text,
                      index < layout.class_labels_size() ? FormatFloat(layout.class_labels(index))
                                                         : absl::StrCat(index),
                      ",");
    }
    for (const float value : row) absl::StrAppend(&text, FormatFloat(value), ",");
    text.back() = '\n';
  }
  return text;
}

std::string NpyHeader(int64_t rows, int64_t columns) {
  constexpr char kLength = 118;
  std::string text = absl::StrCat("{'descr': '<f4', 'fortran_order': False, 'shape': (", rows, ", ",
                                  columns, "), }");
  text.resize(kLength - 1, ' ');
  return absl::StrCat("\x93NUMPY", std::string({1, 0, kLength, 0}), text, "\n");
}

absl::Status Predict(const Inference& inference, const v1::DataLayout& layout,
                     const std::string& path) {
  const bool npy = absl::EndsWithIgnoreCase(path, ".npy");
  const auto produce = [&](const WriteBytes& write) {
    const SampleSpec& spec = inference.spec;
    GW_RETURN_IF_ERROR(
        write(npy ? NpyHeader(inference.data.size(), spec.outputs) : CsvHeader(spec)));
    absl::Status status =
        inference.ForEachBatch(Executor::kPredict, [&](const Batch&, const auto& result) {
          return npy ? write(AsBytes(result.output)) : write(CsvRows(spec, layout, result.output));
        });
    status.Update(CheckMappedFiles());
    return status;
  };
  if (!path.empty()) return StreamFileAtomically(path, produce);
  return produce(
      [](absl::string_view bytes) { return WriteAll(STDOUT_FILENO, bytes, "standard output"); });
}

}  // namespace

int EvalCommand(const std::vector<std::string>& arguments) {
  constexpr char kProgram[] = "gradwire eval";
  JobOptions job;
  FlagSet flags(kProgram, kEvalUsage);
  AddJobFlags(flags, job, option::kInference);
  if (const auto exit = flags.Parse(arguments, [&] { return Validate(job); })) return *exit;
  const auto report = [](const Inference& inference, const v1::DataLayout&) -> absl::Status {
    GW_ASSIGN_OR_RETURN(const Scores scores, inference.Evaluate());
    GW_RETURN_IF_ERROR(CheckMappedFiles());
    Print(scores.ToJson("samples", inference.data.size()));
    return absl::OkStatus();
  };
  return ReportOutcome(kProgram, Infer(job, Workload::kEvaluation, report));
}

int PredictCommand(const std::vector<std::string>& arguments) {
  constexpr char kProgram[] = "gradwire predict";
  JobOptions job;
  std::string output;
  FlagSet flags(kProgram, kPredictUsage);
  flags.Add(
      "output", &output,
      "A file instead of standard output. One that ends in .npy gets [rows, outputs] as float32.");
  AddJobFlags(flags, job, option::kInference);
  if (const auto exit = flags.Parse(arguments, [&] { return Validate(job, output); })) return *exit;
  const auto write = [&](const Inference& inference, const v1::DataLayout& layout) {
    return Predict(inference, layout, output);
  };
  return ReportOutcome(kProgram, Infer(job, Workload::kPrediction, write));
}

}  // namespace gradwire
