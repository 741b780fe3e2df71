#include "trainer/job/workload.h"

#include <algorithm>

#include "common/base/fingerprint.h"
#include "trainer/models/fine_tuning.h"
#include "trainer/ops/compile.h"
#include "trainer/ops/initializer.h"

namespace gradwire {
namespace {

DataOptions DataOptionsOf(const JobOptions& options) {
  return {options.label_column, options.ignore_columns, options.header, options.shuffle_window};
}

// For each buffer, the size of the smallest table that its ids reach.
std::vector<int64_t> IdLimits(const Graph& graph) {
  std::vector<int64_t> limits(graph.buffers.size(), INT64_MAX);
  for (auto i = graph.id_instructions.rbegin(); i != graph.id_instructions.rend(); ++i) {
    const auto* check = std::get_if<CheckIdsOp>(&i->op);
    for (const int input : i->inputs) {
      limits[input] = std::min(limits[input], check ? check->size : limits[i->output]);
    }
  }
  return limits;
}

SampleSpec SampleSpecOf(const v1::Program& program, const Graph& graph, Loss loss) {
  SampleSpec spec{.label = loss == Loss::kCrossEntropy ? SampleSpec::kClass
                           : loss == Loss::kMse        ? SampleSpec::kNumbers
                                                       : SampleSpec::kProbabilities,
                  .outputs = ElementCount(graph.output_shape)};
  // The inputs are the first buffers.
  const std::vector<int64_t> limits = IdLimits(graph);
  for (const v1::Input& input : program.inputs()) {
    const int64_t limit = limits[spec.inputs.size()];
    spec.inputs.push_back({input.name(),
                           {input.shape().begin(), input.shape().end()},
                           input.ids(),
                           input.pixels(),
                           {input.vocabulary().begin(), input.vocabulary().end()},
                           limit == INT64_MAX ? 2 : limit});
  }
  return spec;
}

absl::Status OpenProgram(const JobOptions& options, const Dataset& dataset, Use use,
                         Workload& workload) {
  SavedWeights start;
  if (!options.init_from.empty()) {
    GW_ASSIGN_OR_RETURN(start, ReadWeights(options.init_from));
  }
  const auto vocabulary = [&] {
    // The rows of a saved table belong to its own words.
    return start.vocabulary.empty() ? dataset.Vocabulary(options.vocabulary_size)
                                    : start.vocabulary;
  };
  if (!options.model.empty()) {
    const ModelSizes sizes{options.classes, options.vocabulary_size,
                           [&] { return dataset.ImageShape(); }, vocabulary};
    GW_ASSIGN_OR_RETURN(workload.program, LoadModel(options.model, sizes, workload.notes, use));
  }
  GW_RETURN_IF_ERROR(ValidateProgram(workload.program));
  if (options.init_from.empty()) return absl::OkStatus();
  return InitializeFrom(std::move(start), options.init_except, workload.program, workload.notes);
}

// A copy with no stored values, which may be most of the memory. Their hash goes into `hash`.
v1::Program Outline(v1::Program& program, uint64_t& hash) {
  std::vector<std::unique_ptr<v1::FloatList>> values;
  for (v1::Parameter& parameter : *program.mutable_parameters()) {
    if (!values.emplace_back(parameter.release_values())) continue;
    hash = Fingerprint(AsBytes(absl::MakeConstSpan(values.back()->data())), hash);
    parameter.set_constant(0);
  }
  v1::Program outline = program;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i]) program.mutable_parameters(i)->set_allocated_values(values[i].release());
  }
  return outline;
}

absl::Status OpenEvalData(const JobOptions& options, const Dataset& training, Workload& workload) {
  const bool beside = options.eval_data.empty() && Dataset::HasTestSet(options.data);
  if (options.eval_data == "none") {
    workload.eval_data = nullptr;
  } else if (beside || !options.eval_data.empty()) {
    GW_ASSIGN_OR_RETURN(const Dataset dataset,
                        Dataset::Open(beside ? options.data : options.eval_data, Split::kTest,
                                      DataOptionsOf(options)));
    GW_RETURN_IF_ERROR(dataset.CheckSameOrder(training));
    GW_ASSIGN_OR_RETURN(workload.eval_data, dataset.Bind(workload.spec, workload.notes));
  }
  if (!workload.eval_data || workload.eval_data->size() > 0) return absl::OkStatus();
  return Invalid("the evaluation data has no rows");
}

}  // namespace

absl::Status Workload::Open(const JobOptions& options, Purpose purpose) {
  const bool trains = purpose == kTraining || purpose == kPlanning;
  Dataset dataset;
  if (!options.data.empty()) {
    const Split split = trains ? Split::kTrain : Split::kTest;
    GW_ASSIGN_OR_RETURN(dataset, Dataset::Open(options.data, split, DataOptionsOf(options)));
  }
  GW_RETURN_IF_ERROR(
      OpenProgram(options, dataset, trains ? Use::kTraining : Use::kInference, *this));
  if (!options.loss.empty()) program.set_loss(options.loss);
  if (program.loss().empty()) program.set_loss("cross_entropy");
  GW_ASSIGN_OR_RETURN(loss, ParseLoss(program.loss()));
  to_save = Outline(program, fingerprint);
  fingerprint = Fingerprint(to_save.SerializeAsString(), fingerprint);
  GW_RETURN_IF_ERROR(Freeze(options.freeze, program));
  if (purpose == kPlanning) return absl::OkStatus();

  GW_ASSIGN_OR_RETURN(const Graph graph,
                      Compile(program, {.training = purpose == kTraining},
                              purpose == kPrediction ? std::nullopt : std::optional(loss)));
  spec = SampleSpecOf(program, graph, loss);
  spec.labelled = purpose != kPrediction;
  if (!options.data.empty()) {
    GW_ASSIGN_OR_RETURN(data, dataset.Bind(spec, notes));
  }
  if (data->size() < 1) return Invalid("the training data has no rows");
  if (data->window() < 1) return Invalid("the training data's window has no rows");
  return purpose == kTraining ? OpenEvalData(options, dataset, *this) : absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Executor>> Workload::Load(Backend& backend, ExecutorOptions options,
                                                         uint64_t seed, bool all) {
  v1::Program outline = to_save;
  for (int i = 0; i < program.parameters_size(); ++i) {
    outline.mutable_parameters(i)->set_role(program.parameters(i).role());
  }
  options.loss = loss;
  GW_ASSIGN_OR_RETURN(auto executor, Executor::Create(outline, backend, std::move(options)));
  for (int i = 0; i < program.parameters_size(); ++i) {
    v1::Parameter& parameter = *program.mutable_parameters(i);
    if (all || parameter.role() == v1::Parameter::FROZEN) {
      Initialize(parameter, seed, executor->parameter(i));
    }
    parameter.set_constant(0);
  }
  executor->ParametersChanged();
  return executor;
}

}  // namespace gradwire
