#include "trainer/models/fine_tuning.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "common/base/report.h"
#include "trainer/ops/initializer.h"

namespace gradwire {
namespace {

// One for each parameter, and then for each table.
absl::StatusOr<std::vector<bool>> Select(absl::string_view flag, const Patterns& patterns,
                                         const v1::Program& program) {
  std::vector<std::string> names;
  for (const v1::Parameter& parameter : program.parameters()) names.push_back(parameter.name());
  for (const v1::Table& table : program.tables()) names.push_back(table.name());
  std::vector<bool> selected(names.size());
  for (const std::string& pattern : patterns) {
    bool any = false;
    for (size_t i = 0; i < names.size(); ++i) {
      if (Matches(pattern, names[i])) any = selected[i] = true;
    }
    if (!any) return Invalid("--", flag, ": '", pattern, "' matches none of ", ListSome(names));
  }
  return selected;
}

// Adds to `unfit` if the weights have nothing of its width.
void InitializeTable(const v1::Table& table, bool excepted, SavedWeights& weights,
                     SavedTables& tables, std::vector<std::string>& unfit) {
  auto rows = weights.tables.extract(table.name());
  auto matrix = weights.tensors.extract(table.name());
  if (excepted) return;
  if (rows && rows.mapped().width == table.width()) {
    tables[table.name()] = std::move(rows.mapped());
  } else if (matrix && matrix.mapped().shape.size() == 2 &&
             matrix.mapped().shape[1] == table.width()) {
    tables[table.name()] = TableOfMatrix(table.width(), std::move(matrix.mapped().values));
  } else {
    unfit.push_back(absl::StrCat("table ", table.name(), " of width ", table.width()));
  }
}

absl::Status ReplaceGathers(const v1::Parameter& parameter, v1::Program& program) {
  const std::string& name = parameter.name();
  if (parameter.shape_size() != 2 || program.output() == name) return Invalid("it is no embedding");
  for (v1::Node& node : *program.mutable_nodes()) {
    if (std::find(node.inputs().begin(), node.inputs().end(), name) == node.inputs().end())
      continue;
    if (!node.has_gather() || node.gather().axis() % 2 != 0) {
      return Invalid("node '", node.output(), "' does more with it than to pick rows");
    }
    node.mutable_inputs()->erase(node.inputs().begin());
    node.mutable_lookup()->set_table(name);
  }
  return absl::OkStatus();
}

void AddTable(const v1::Parameter& parameter, Model& model) {
  v1::Table& table = *model.program.add_tables();
  table.set_name(parameter.name());
  table.set_width(parameter.shape(1));
  table.set_uniform(parameter.uniform());
  table.set_constant(parameter.constant());
  table.set_frozen(parameter.role() != v1::Parameter::TRAINED);
  if (!parameter.has_values()) return;
  const auto& values = parameter.values().data();
  double squares = 0;
  for (const double value : values) squares += value * value;
  // Further rows are as large as these.
  table.set_uniform(std::sqrt(3 * squares / values.size()));
  model.tables[table.name()] = TableOfMatrix(table.width(), {values.begin(), values.end()});
}

}  // namespace

bool Matches(const std::string& pattern, const std::string& name) {
  return pattern == name || fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
}

absl::Status UseTables(const Patterns& patterns, Model& model) {
  v1::Program& program = model.program;
  GW_ASSIGN_OR_RETURN(const std::vector<bool> chosen, Select("tables", patterns, program));
  google::protobuf::RepeatedPtrField<v1::Parameter> parameters;
  parameters.Swap(program.mutable_parameters());
  for (int i = 0; i < parameters.size(); ++i) {
    if (!chosen[i]) {
      *program.add_parameters() = std::move(parameters[i]);
      continue;
    }
    GW_RETURN_IF_ERROR(
        Annotate(ReplaceGathers(parameters[i], program), "--tables: " + parameters[i].name()));
    AddTable(parameters[i], model);
  }
  return absl::OkStatus();
}

absl::Status InitializeFrom(SavedWeights weights, const Patterns& except, Model& model,
                            Notes& notes) {
  v1::Program& program = model.program;
  GW_ASSIGN_OR_RETURN(const std::vector<bool> excepted, Select("init_except", except, program));
  std::vector<std::string> unfit, unused;
  for (int i = 0; i < program.parameters_size(); ++i) {
    v1::Parameter& parameter = *program.mutable_parameters(i);
    const auto node = weights.tensors.extract(parameter.name());
    if (excepted[i]) continue;
    const Shape shape(parameter.shape().begin(), parameter.shape().end());
    if (!node || node.mapped().shape != shape) {
      unfit.push_back(absl::StrCat(parameter.name(), " ", FormatShape(shape), " (it has ",
                                   node ? FormatShape(node.mapped().shape)
                                   : weights.tables.contains(parameter.name())
                                       ? "a table; see --tables"
                                       : "none",
                                   ")"));
      continue;
    }
    GW_RETURN_IF_ERROR(SetValues(node.mapped().values, parameter));
    GW_RETURN_IF_ERROR(Annotate(ValidateInitializer(parameter, ElementCount(shape)),
                                "--init_from: tensor " + parameter.name()));
  }
  for (int i = 0; i < program.tables_size(); ++i) {
    InitializeTable(program.tables(i), excepted[program.parameters_size() + i], weights,
                    model.tables, unfit);
  }
  if (!unfit.empty()) {
    return Invalid("--init_from lacks ", ListSome(unfit),
                   "; --init_except lets tensors start afresh");
  }
  for (const auto& [name, tensor] : weights.tensors) unused.push_back(name);
  for (const auto& [name, table] : weights.tables) unused.push_back(name);
  if (!unused.empty()) notes.push_back("the model does not use --init_from's " + ListSome(unused));
  return absl::OkStatus();
}

absl::StatusOr<std::set<std::string>> SettleDoubts(const Patterns& freeze, const Patterns& train,
                                                   Model& model) {
  GW_RETURN_IF_ERROR(Select("train", train, model.program).status());
  std::map<std::string, v1::Parameter*> parameters;
  for (v1::Parameter& p : *model.program.mutable_parameters()) parameters[p.name()] = &p;
  std::set<std::string> fixed;
  std::map<std::string, std::vector<std::string>> open;
  for (const Doubt& doubt : model.doubts) {
    const auto matches = [&](const std::string& pattern) { return Matches(pattern, doubt.tensor); };
    const bool trained = std::ranges::any_of(train, matches);
    if (!parameters.contains(doubt.tensor)) continue;
    if (std::ranges::any_of(freeze, matches) || (doubt.likely_fixed && !trained)) {
      fixed.insert(doubt.tensor);
    } else if (trained) {
      parameters[doubt.tensor]->set_role(doubt.role);
    } else {
      open[doubt.question].push_back(doubt.tensor);
    }
  }
  if (open.empty()) return fixed;
  std::string questions;
  for (const auto& [question, names] : open)
    absl::StrAppend(&questions, "\n  whether these ", question, ": ", ListSome(names));
  return Invalid("the file does not say", questions,
                 "\n  Name each of them with --train or --freeze, or else ", kExportAdvice);
}

absl::Status Freeze(const Patterns& patterns, v1::Program& program) {
  GW_ASSIGN_OR_RETURN(const std::vector<bool> frozen, Select("freeze", patterns, program));
  for (int i = 0; i < program.parameters_size(); ++i) {
    if (frozen[i]) program.mutable_parameters(i)->set_role(v1::Parameter::FROZEN);
  }
  for (int i = 0; i < program.tables_size(); ++i) {
    if (frozen[program.parameters_size() + i]) program.mutable_tables(i)->set_frozen(true);
  }
  return absl::OkStatus();
}

}  // namespace gradwire
