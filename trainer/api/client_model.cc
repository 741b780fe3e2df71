#include "trainer/api/client_model.h"

#include <set>

#include "absl/strings/str_join.h"
#include "common/base/report.h"
#include "common/optimizer/hyperparameters.h"
#include "common/rows/table_spec.h"

namespace gradwire {

absl::StatusOr<v1::Plan> PlanOf(TranspileOptions transpile, const ClientModel& model,
                                const ModelDetails& details) {
  GW_RETURN_IF_ERROR(ValidateHyperparameters(model.hyperparameters));
  const auto check_group = [&](const std::string& name, uint32_t group) {
    if (group < uint32_t(model.hyperparameters.groups_size())) return absl::OkStatus();
    return Invalid("there is no optimizer ", group, " for ", Printable(name));
  };
  v1::Program program;
  for (const ClientModel::Tensor& tensor : model.tensors) {
    GW_RETURN_IF_ERROR(check_group(tensor.name, tensor.group));
    GW_RETURN_IF_ERROR(
        CheckDenseOptimizer(tensor.name, model.hyperparameters.groups(tensor.group)));
    v1::Parameter& parameter = *program.add_parameters();
    parameter.set_name(tensor.name);
    parameter.add_shape(tensor.values.size());
    transpile.parameter_groups.push_back(tensor.group);
  }
  for (const auto& [table, group] : model.tables) {
    GW_RETURN_IF_ERROR(check_group(table.name(), group));
    *program.add_tables() = table;
    transpile.table_optimizers.push_back(
        TableOptimizerOf(group, model.hyperparameters.groups(group)));
  }
  GW_ASSIGN_OR_RETURN(v1::Plan plan, Transpile(program, transpile));
  for (const v1::TableSpec& spec : plan.trainer().tables()) {
    GW_RETURN_IF_ERROR(Annotate(ValidateTableSpec(spec), "table " + Printable(spec.name())));
  }
  const auto describe = [&](auto& tensors) {
    for (size_t i = 0; i < details.tensors.size(); ++i) {
      tensors[i].clear_shape();
      tensors[i].MergeFrom(details.tensors[i]);
    }
  };
  describe(*plan.mutable_trainer()->mutable_tensors());
  for (v1::PserverProgram& shard : *plan.mutable_pservers()) describe(*shard.mutable_tensors());
  return plan;
}

v1::Setting OptimizerKindsOf(const v1::Hyperparameters& hyperparameters) {
  std::set<std::string> kinds;
  for (const v1::Optimizer& group : hyperparameters.groups()) {
    kinds.insert(v1::Optimizer::descriptor()->FindFieldByNumber(group.kind_case())->name());
  }
  return MakeSetting("the optimizer", absl::StrJoin(kinds, " and "));
}

}  // namespace gradwire
