#include "trainer/models/fine_tuning.h"

#include <fnmatch.h>

#include "common/base/report.h"
#include "trainer/ops/initializer.h"

namespace gradwire {
namespace {

absl::StatusOr<std::vector<bool>> Select(absl::string_view flag, const Patterns& patterns,
                                         const v1::Program& program) {
  std::vector<std::string> names;
  for (const v1::Parameter& parameter : program.parameters()) names.push_back(parameter.name());
  std::vector<bool> selected(names.size());
  for (const std::string& pattern : patterns) {
    bool any = false;
    for (size_t i = 0; i < names.size(); ++i) {
      if (pattern == names[i] || fnmatch(pattern.c_str(), names[i].c_str(), 0) == 0 ||
          fnmatch((pattern + ".*").c_str(), names[i].c_str(), 0) == 0) {
        any = selected[i] = true;
      }
    }
    if (!any) return Invalid("--", flag, ": '", pattern, "' matches none of ", ListSome(names));
  }
  return selected;
}

}  // namespace

absl::Status InitializeFrom(SavedWeights weights, const Patterns& except, v1::Program& program,
                            Notes& notes) {
  GW_ASSIGN_OR_RETURN(const std::vector<bool> excepted, Select("init_except", except, program));
  std::vector<std::string> unfit, unused;
  for (int i = 0; i < program.parameters_size(); ++i) {
    v1::Parameter& parameter = *program.mutable_parameters(i);
    const auto node = weights.tensors.extract(parameter.name());
    if (excepted[i]) continue;
    const Shape shape(parameter.shape().begin(), parameter.shape().end());
    if (!node || node.mapped().shape != shape) {
      unfit.push_back(absl::StrCat(parameter.name(), " ", FormatShape(shape), " (it has ",
                                   node ? FormatShape(node.mapped().shape) : "none", ")"));
      continue;
    }
    GW_RETURN_IF_ERROR(SetValues(node.mapped().values, parameter));
    GW_RETURN_IF_ERROR(Annotate(ValidateInitializer(parameter, ElementCount(shape)),
                                "--init_from: tensor " + parameter.name()));
  }
  if (!unfit.empty()) {
    return Invalid("--init_from lacks ", ListSome(unfit),
                   "; --init_except lets tensors start afresh");
  }
  for (const auto& [name, tensor] : weights.tensors) unused.push_back(name);
  if (!unused.empty()) notes.push_back("the model does not use --init_from's " + ListSome(unused));
  return absl::OkStatus();
}

absl::Status Freeze(const Patterns& patterns, v1::Program& program) {
  GW_ASSIGN_OR_RETURN(const std::vector<bool> frozen, Select("freeze", patterns, program));
  for (int i = 0; i < program.parameters_size(); ++i) {
    if (frozen[i]) program.mutable_parameters(i)->set_role(v1::Parameter::FROZEN);
  }
  return absl::OkStatus();
}

}  // namespace gradwire
