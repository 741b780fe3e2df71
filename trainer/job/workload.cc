#include "trainer/job/workload.h"

#include <algorithm>

#include "common/base/fingerprint.h"
#include "common/base/flags.h"
#include "common/optimizer/kernels.h"
#include "trainer/client/checkpointer.h"
#include "trainer/job/fields.h"
#include "trainer/job/table_flags.h"
#include "trainer/models/fine_tuning.h"
#include "trainer/ops/compile.h"
#include "trainer/ops/initializer.h"

namespace gradwire {
namespace {

// How many ids synthetic data gives a table.
constexpr int64_t kSyntheticIds = 10'000;

DataOptions DataOptionsOf(const JobOptions& options, Split split) {
  return {.label_column = options.label_column,
          .ignore_columns = options.ignore_columns,
          .header = options.header,
          .shuffle_window = options.shuffle_window,
          .format = options.format,
          .dense_slots = options.dense_slots,
          .separator = options.separator == "\\t" ? "\t" : options.separator,
          .decimal = options.decimal,
          .shuffle = options.shuffle && split == Split::kTrain,
          .id_columns = options.id_columns,
          .number_columns = options.number_columns,
          .list_columns = options.list_columns,
          .weight_column = options.weight_column,
          .trains = split == Split::kTrain};
}

// What a trained model remembers of its data, if `program` has the same inputs, or those and an
// extension of them.
std::optional<Reading> MemoryOf(const v1::Program& trained, const v1::Program& program) {
  const auto alike = [](const v1::Input& a, const v1::Input& b) {
    return a.name() == b.name() && absl::MakeSpan(a.shape()) == absl::MakeSpan(b.shape());
  };
  const auto [old_rest, rest] = std::ranges::mismatch(trained.inputs(), program.inputs(), alike);
  // Only training gives a saved model its loss.
  if (trained.loss().empty() || old_rest != trained.inputs().end() ||
      (rest != program.inputs().end() && rest->extension() == 0)) {
    return std::nullopt;
  }
  return Reading{trained.has_data_layout() ? Reading::kRecorded : Reading::kUnrecorded,
                 trained.data_layout()};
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
    const bool any_id = limit == INT64_MAX && !program.tables().empty();
    SampleSpec::Input& added = spec.inputs.emplace_back(SampleSpec::Input::Of(input));
    added.id_limit = any_id ? kSyntheticIds : limit == INT64_MAX ? 2 : limit;
    added.any_id = any_id;
  }
  return spec;
}

Names VocabularyOf(const v1::Program& program) {
  if (program.inputs().empty()) return {};
  return {program.inputs(0).vocabulary().begin(), program.inputs(0).vocabulary().end()};
}

// Sets the workload's program and tables, and its reading to what the model remembers of its data.
// Returns the constants and buffers that the model's file gave as parameters.
absl::StatusOr<std::set<std::string>> OpenProgram(const JobOptions& options, Use use,
                                                  Workload& workload) {
  const Dataset& dataset = workload.dataset;
  SavedWeights start;
  if (!options.init_from.empty()) {
    GW_ASSIGN_OR_RETURN(start, ReadWeights(options.init_from));
  }
  GW_ASSIGN_OR_RETURN(const v1::Program checkpointed, CheckpointedProgram(options));
  const auto fields = [&] { return FieldsOf(dataset, options, {checkpointed, start.program}); };
  const auto vocabulary = [&] {
    // The rows of a saved table belong to its own words.
    const Names own = VocabularyOf(start.program);
    return own.empty() ? dataset.Vocabulary(options.vocabulary_size) : own;
  };
  Model model{std::move(workload.program)};
  if (!options.model.empty()) {
    const ModelSizes sizes{
        options.classes, options.vocabulary_size, [&] { return dataset.ImageShape(); },
        vocabulary,      options.embedding_size,  fields};
    GW_ASSIGN_OR_RETURN(model, LoadModel(options.model, sizes, workload.notes, use));
  }
  GW_RETURN_IF_ERROR(ValidateProgram(model.program));
  auto fixed = SettleDoubts(options.freeze, options.train, model);
  if (!fixed.ok()) return Annotate(fixed.status(), options.model);
  if (!options.tables.empty()) {
    GW_RETURN_IF_ERROR(UseTables(options.tables, model));
    GW_RETURN_IF_ERROR(Annotate(ValidateProgram(model.program), "--tables"));
  }
  // A job goes on with the defaults with which it has begun.
  if (!checkpointed.inputs().empty()) {
    model.program.set_optimizer(checkpointed.optimizer());
    model.program.clear_adagrad_lr();
    if (checkpointed.has_adagrad_lr()) model.program.set_adagrad_lr(checkpointed.adagrad_lr());
  }
  std::optional<Reading> reading = MemoryOf(checkpointed, model.program);
  if (!reading) reading = MemoryOf(start.program, model.program);
  if (!reading && HoldsWeights(options.model)) reading = MemoryOf(model.program, model.program);
  if (!options.init_from.empty()) {
    GW_RETURN_IF_ERROR(
        InitializeFrom(std::move(start), options.init_except, model, workload.notes));
  }
  workload.program = std::move(model.program);
  workload.program.clear_data_layout();
  workload.tables = std::move(model.tables);
  if (reading && !options.ignore_layout) workload.reading = *reading;
  return fixed;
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

// Jobs compare the optimizer and the rate that they use, and not the model's defaults.
v1::Program WithoutDefaults(v1::Program program) {
  program.clear_optimizer();
  program.clear_adagrad_lr();
  return program;
}

uint64_t StructureFingerprint(v1::Program structure) {
  structure.clear_name();
  for (v1::Parameter& parameter : *structure.mutable_parameters()) parameter.clear_initializer();
  return Fingerprint(structure.SerializeAsString());
}

absl::Status SetFormat(const std::string& flag, v1::Program& program) {
  GW_RETURN_IF_ERROR(CheckSameIds(flag, program.format()));
  if (!flag.empty()) program.set_format(flag);
  if (program.format().empty()) return absl::OkStatus();
  return CheckChoice("format", program.format(), {kCsv, kLibsvm, kCriteo, kSlots});
}

absl::Status OpenData(const JobOptions& options, Workload& workload) {
  Reading& reading = workload.reading;
  SampleSpec& spec = workload.spec;
  spec.weighted =
      spec.labelled && !(options.weight_column.empty() && reading.layout.log().weight().empty());
  if (!options.data.empty()) {
    reading.fields_may_be_absent = !options.continue_from.empty();
    GW_ASSIGN_OR_RETURN(workload.data, workload.dataset.Bind(spec, reading));
    reading.fields_may_be_absent = false;
    if (!workload.dataset.is_synthetic()) reading.history = Reading::kRecorded;
  }
  workload.notes.insert(workload.notes.end(), reading.notes.begin(), reading.notes.end());
  reading.notes.clear();
  if (reading.history == Reading::kRecorded)
    *workload.to_save.mutable_data_layout() = reading.layout;
  if (workload.data->size() < 1) return Invalid("the training data has no rows");
  if (workload.data->window() < 1) return Invalid("the training data's window has no rows");
  return absl::OkStatus();
}

}  // namespace

absl::Status Workload::OpenEvalData(const JobOptions& options) {
  const bool beside = options.eval_data.empty() && Dataset::HasTestSet(options.data);
  if (options.eval_data == "none") {
    eval_data = nullptr;
  } else if (beside || !options.eval_data.empty()) {
    GW_ASSIGN_OR_RETURN(Dataset held_out,
                        Dataset::Open(beside ? options.data : options.eval_data, Split::kTest,
                                      DataOptionsOf(options, Split::kTest)));
    held_out.PreferFormat(program.format());
    GW_ASSIGN_OR_RETURN(eval_data, held_out.Bind(spec, reading));
    notes.insert(notes.end(), reading.notes.begin(), reading.notes.end());
  }
  if (!eval_data || eval_data->size() > 0) return absl::OkStatus();
  return Invalid("the evaluation data has no rows");
}

absl::Status Workload::Open(const JobOptions& options, Purpose purpose) {
  const bool trains = purpose == kTraining || purpose == kPlanning;
  if (!options.data.empty()) {
    const Split split = trains ? Split::kTrain : Split::kTest;
    GW_ASSIGN_OR_RETURN(dataset, Dataset::Open(options.data, split, DataOptionsOf(options, split)));
  }
  GW_ASSIGN_OR_RETURN(const std::set<std::string> fixed,
                      OpenProgram(options, trains ? Use::kTraining : Use::kInference, *this));
  if (!options.loss.empty()) program.set_loss(options.loss);
  if (program.loss().empty()) program.set_loss("cross_entropy");
  GW_ASSIGN_OR_RETURN(loss, ParseLoss(program.loss()));
  GW_ASSIGN_OR_RETURN(precision, ParsePrecision(options.precision));
  GW_RETURN_IF_ERROR(SetFormat(options.format, program));
  dataset.PreferFormat(program.format());
  to_save = Outline(program, fingerprint);
  fingerprint = Fingerprint(WithoutDefaults(to_save).SerializeAsString(), fingerprint);
  structure_fingerprint = StructureFingerprint(WithoutDefaults(to_save));
  for (int i = 0; i < program.parameters_size(); ++i) {
    if (!fixed.contains(program.parameters(i).name())) continue;
    for (v1::Program* each : {&program, &to_save})
      each->mutable_parameters(i)->set_role(v1::Parameter::FROZEN);
  }
  GW_RETURN_IF_ERROR(Freeze(options.freeze, program));
  GW_RETURN_IF_ERROR(ApplyTableFlags(options, program));
  for (const v1::Table& table : program.tables()) {
    if (!table.frozen() || tables.contains(table.name())) continue;
    return Invalid("table ", table.name(), " is frozen but has no rows; see --init_from");
  }
  if (purpose == kPlanning) return absl::OkStatus();

  const bool labelled = purpose == kTraining || purpose == kEvaluation;
  GW_ASSIGN_OR_RETURN(const Graph graph, Compile(program, {.training = purpose == kTraining},
                                                 labelled ? std::optional(loss) : std::nullopt));
  spec = SampleSpecOf(program, graph, loss);
  spec.labelled = labelled;
  if (purpose == kScoring) return absl::OkStatus();
  GW_RETURN_IF_ERROR(OpenData(options, *this));
  // The arrays that no source has taken would stay in memory.
  if (purpose == kTraining) dataset = {};
  if (options.save.empty()) return absl::OkStatus();
  return Annotate(CheckSavable(to_save, options.save), "--save");
}

absl::StatusOr<std::vector<Rows>> Workload::InitialRows() const {
  std::vector<Rows> all;
  for (int i = 0; i < program.tables_size(); ++i) {
    const auto found = tables.find(program.tables(i).name());
    if (found == tables.end()) continue;
    if (!AllFinite(found->second.values)) {
      return Invalid("table ", found->first, " starts with a value that is not finite");
    }
    all.push_back({uint32_t(i), found->second.ids, found->second.values});
  }
  return all;
}

ReadRows Workload::SavedRowReader() const {
  std::vector<SavedTable> saved;
  for (const v1::Table& table : program.tables()) {
    const auto found = tables.find(table.name());
    saved.push_back(found == tables.end() ? SavedTable{table.width()} : found->second);
  }
  return [saved = std::move(saved)](absl::Span<const RowQuery> queries, bool) {
    for (const RowQuery& query : queries)
      ReadSavedRows(saved[query.table], query.ids, query.values);
    return absl::OkStatus();
  };
}

absl::StatusOr<std::unique_ptr<Executor>> Workload::Load(Backend& backend, ExecutorOptions options,
                                                         uint64_t seed, bool all) {
  v1::Program outline = to_save;
  for (int i = 0; i < program.parameters_size(); ++i) {
    outline.mutable_parameters(i)->set_role(program.parameters(i).role());
  }
  *outline.mutable_tables() = program.tables();
  options.loss = loss;
  options.precision = precision;
  options.weighted = spec.weighted;
  GW_ASSIGN_OR_RETURN(auto executor, Executor::Create(outline, backend, std::move(options)));
  for (int i = 0; i < program.parameters_size(); ++i) {
    v1::Parameter& parameter = *program.mutable_parameters(i);
    if (all || parameter.role() == v1::Parameter::FROZEN) {
      Initialize(parameter, seed, executor->parameter(i));
    }
    parameter.set_constant(0);
  }
  executor->AllParametersChanged();
  return executor;
}

}  // namespace gradwire
