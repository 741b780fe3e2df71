#include <unistd.h>

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/report.h"
#include "tools/cli/commands.h"
#include "tools/cli/prediction_writer.h"
#include "trainer/job/job_flags.h"
#include "trainer/job/output_paths.h"
#include "trainer/job/predictor.h"
#include "trainer/job/tally.h"
#include "trainer/job/unseen_ids.h"

namespace gradwire {
namespace {

constexpr char kEvalUsage[] = R"(Usage: gradwire eval --model=SAVED --data=DATA

Prints one line of JSON with the mean loss, the accuracy and, for two classes, the AUC. For a model
with tables it has each field's share of unseen ids too. SAVED is a file that --save wrote, or any
ONNX file; other models need --init_from. Of a folder, the test files are read.)";

constexpr char kPredictUsage[] =
    R"(Usage: gradwire predict --model=SAVED --data=DATA [--output=FILE]

Writes the model's outputs for each row, in order, as CSV. With cross_entropy or bce_with_logits and
one output, the column `class` has the predicted class. The data needs no labels. For example:

  gradwire predict --model=clicks.safetensors --data=new.csv --keep_columns=user --probabilities)";

absl::Status Validate(const JobOptions& job, const std::string& output = "") {
  GW_RETURN_IF_ERROR(ValidateJobOptions(job, {}));
  GW_RETURN_IF_ERROR(ValidateOutputPaths(job, {.outputs = {{"output", output}}}));
  if (HoldsWeights(job.model) || !job.init_from.empty()) return absl::OkStatus();
  return Invalid("--model=", job.model,
                 " has no trained weights; give a saved model, or --init_from");
}

absl::StatusOr<std::unique_ptr<Predictor>> OpenPredictor(JobOptions job,
                                                         Workload::Purpose purpose) {
  if (!job.threads) job.threads = DefaultThreads(1);
  GW_ASSIGN_OR_RETURN(std::unique_ptr<Predictor> predictor, Predictor::Open(job, purpose));
  for (const std::string& note : predictor->workload().notes) Log("note: " + note);
  Log("device: " + predictor->device_name());
  return predictor;
}

absl::Status Evaluate(const JobOptions& job) {
  GW_ASSIGN_OR_RETURN(const auto predictor, OpenPredictor(job, Workload::kEvaluation));
  const Workload& workload = predictor->workload();
  Tally tally(workload.spec);
  UnseenIds unseen(workload);
  GW_RETURN_IF_ERROR(predictor->ForEachBatch([&](const Batch& batch, const auto& result) {
    tally.Add(batch, result);
    unseen.Add(batch);
    return absl::OkStatus();
  }));
  Scores scores = tally.Finish();
  scores.unseen = unseen.Shares();
  Print(scores.ToJson("samples", workload.data->size()));
  return absl::OkStatus();
}

void LogShares(const UnseenIds& unseen) {
  Names fields;
  for (const auto& [name, share] : unseen.Shares()) {
    fields.push_back(Printable(name) +
                     (std::isnan(share) ? " has no ids" : absl::StrFormat(" %.3g%%", 100 * share)));
  }
  if (!fields.empty()) Log("unseen ids: " + absl::StrJoin(fields, ", "));
}

absl::Status Predict(const JobOptions& job, const PredictionOptions& options,
                     const std::string& path) {
  GW_ASSIGN_OR_RETURN(const auto predictor, OpenPredictor(job, Workload::kPrediction));
  GW_ASSIGN_OR_RETURN(auto writer, PredictionWriter::Create(predictor->workload(), options));
  UnseenIds unseen(predictor->workload());
  const auto produce = [&](const WriteBytes& write) {
    GW_RETURN_IF_ERROR(write(writer.Header()));
    return predictor->ForEachBatch([&](const Batch& batch, const auto& result) -> absl::Status {
      unseen.Add(batch);
      GW_ASSIGN_OR_RETURN(const std::string rows, writer.Rows(result.output));
      return write(rows);
    });
  };
  const auto print = [](absl::string_view bytes) {
    return WriteAll(STDOUT_FILENO, bytes, "standard output");
  };
  GW_RETURN_IF_ERROR(path.empty() ? produce(print) : StreamFileAtomically(path, produce));
  LogShares(unseen);
  return absl::OkStatus();
}

}  // namespace

int EvalCommand(const std::vector<std::string>& arguments) {
  constexpr char kProgram[] = "gradwire eval";
  JobOptions job;
  FlagSet flags(kProgram, kEvalUsage);
  AddJobFlags(flags, job, option::kInference);
  if (const auto exit = flags.Parse(arguments, [&] { return Validate(job); })) return *exit;
  return ReportOutcome(kProgram, Evaluate(job));
}

int PredictCommand(const std::vector<std::string>& arguments) {
  constexpr char kProgram[] = "gradwire predict";
  JobOptions job;
  std::string output;
  PredictionOptions options;
  FlagSet flags(kProgram, kPredictUsage);
  flags.Add(
      "output", &output,
      "A file instead of standard output. One that ends in .npy gets [rows, outputs] as float32.");
  flags.Add("probabilities", &options.probabilities,
            "Add the probability of each output. An .npy file gets only those.");
  flags.Add("keep_columns", &options.keep_columns,
            "Columns of the data to copy in front, by name or from 0, such as a row's key.");
  AddJobFlags(flags, job, option::kInference);
  const auto validate = [&] {
    options.npy = absl::EndsWithIgnoreCase(output, ".npy");
    if (options.npy && !options.keep_columns.empty())
      return Invalid("--keep_columns needs CSV as the output, and not .npy");
    return Validate(job, output);
  };
  if (const auto exit = flags.Parse(arguments, validate)) return *exit;
  return ReportOutcome(kProgram, Predict(job, options, output));
}

}  // namespace gradwire
