#include "trainer/job/recipe.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/job/job_spec.h"
#include "common/optimizer/hyperparameters.h"
#include "common/rows/table_spec.h"

namespace gradwire {
namespace {

bool IsAdam(const std::string& optimizer) { return optimizer == "adam" || optimizer == "adamw"; }

v1::Optimizer OptimizerOf(const JobOptions& options, const std::string& name, float lr) {
  v1::Optimizer optimizer;
  const auto with_rates = [&](auto* kind) {
    kind->set_lr(lr);
    kind->set_weight_decay(options.weight_decay);
    return kind;
  };
  // The constants are PyTorch's defaults.
  if (IsAdam(name)) {
    v1::Adam& adam = *with_rates(optimizer.mutable_adam());
    adam.set_beta1(0.9);
    adam.set_beta2(0.999);
    adam.set_eps(1e-8f);
    adam.set_decoupled(name == "adamw");
  } else if (name == "adagrad") {
    with_rates(optimizer.mutable_adagrad())->set_eps(1e-10f);
  } else if (name == "rowwise_adagrad") {
    with_rates(optimizer.mutable_rowwise_adagrad())->set_eps(1e-10f);
  } else if (name == "ftrl") {
    v1::Ftrl& ftrl = *with_rates(optimizer.mutable_ftrl());
    ftrl.set_beta(options.ftrl_beta);
    ftrl.set_l1(options.ftrl_l1);
    ftrl.set_l2(options.ftrl_l2);
  } else {
    v1::Sgd& sgd = *with_rates(optimizer.mutable_sgd());
    sgd.set_momentum(options.momentum);
    sgd.set_nesterov(options.nesterov);
  }
  return optimizer;
}

absl::Status CheckDenseOptimizerName(const std::string& name) {
  if (IsAdam(name) || name == "sgd" || name == "adagrad" || name == "ftrl") return absl::OkStatus();
  if (name == "rowwise_adagrad")
    return Invalid(name, " is only for tables; give it as --table_optimizer");
  return Invalid(name, " is unknown; use sgd or adam or adamw or adagrad or ftrl");
}

}  // namespace

absl::Status CheckTableOptimizerName(const std::string& name) {
  const absl::Status dense = CheckDenseOptimizerName(name);
  if (dense.ok() || name == "rowwise_adagrad") return absl::OkStatus();
  return Invalid(dense.message(), " or rowwise_adagrad");
}

std::string OptimizerName(const JobOptions& options, const v1::Program& program) {
  if (!options.optimizer.empty()) return options.optimizer;
  const bool has_momentum = options.momentum != 0 || options.nesterov;
  return has_momentum || program.optimizer().empty() ? "sgd" : program.optimizer();
}

float RateOf(const JobOptions& options, const v1::Program& program, const std::string& optimizer) {
  if (options.lr) return *options.lr;
  if (optimizer.ends_with("adagrad") && program.has_adagrad_lr()) return program.adagrad_lr();
  return IsAdam(optimizer) ? 0.001f : 0.01f;
}

absl::Status ValidateRecipe(const JobOptions& o) {
  const std::string name = OptimizerName(o, {});
  if (const absl::Status known = CheckDenseOptimizerName(name); !known.ok()) {
    return Invalid("--optimizer=", known.message());
  }
  if (name != "sgd" && (o.momentum != 0 || o.nesterov)) {
    return Invalid("--momentum and --nesterov are for --optimizer=sgd, not ", name);
  }
  if (o.lr_milestones.empty() == (o.lr_schedule == "piecewise")) {
    return Invalid("--lr_milestones and --lr_schedule=piecewise need each other");
  }
  if (!std::isfinite(o.lr_gamma) || o.lr_gamma < 0) {
    return Invalid("--lr_gamma must be finite and not negative, not ", o.lr_gamma);
  }
  v1::Hyperparameters hyperparameters;
  hyperparameters.set_clip_norm(o.clip_norm);
  *hyperparameters.add_groups() = OptimizerOf(o, name, RateOf(o, {}, name));
  *hyperparameters.add_groups() = OptimizerOf(o, "ftrl", RateOf(o, {}, name));
  const absl::Status status = ValidateHyperparameters(hyperparameters);
  return status.ok() ? absl::OkStatus() : Invalid("--", status.message());
}

absl::StatusOr<Recipe> Recipe::Create(const JobOptions& options, const v1::Program& program,
                                      int64_t total_steps) {
  Recipe recipe(options, total_steps);
  const std::string name = OptimizerName(options, program);
  GW_RETURN_IF_ERROR(Annotate(CheckDenseOptimizerName(name), "the model's optimizer"));
  std::vector<Group>& groups = recipe.groups_ = {{name, RateOf(options, program, name)}};
  for (const v1::Table& table : program.tables()) {
    Group group{table.optimizer().empty() ? name : table.optimizer()};
    group.lr = table.has_lr() ? table.lr() : RateOf(options, program, group.optimizer);
    v1::Hyperparameters alone;
    *alone.add_groups() = OptimizerOf(options, group.optimizer, group.lr);
    GW_RETURN_IF_ERROR(Annotate(CheckTableOptimizerName(group.optimizer), "table " + table.name()));
    GW_RETURN_IF_ERROR(Annotate(ValidateHyperparameters(alone), "table " + table.name()));
    const uint32_t index = std::find(groups.begin(), groups.end(), group) - groups.begin();
    if (index == groups.size()) groups.push_back(group);
    recipe.tables_.push_back(TableOptimizerOf(index, alone.groups(0)));
  }
  const auto is_ftrl = [](const Group& group) { return group.optimizer == "ftrl"; };
  if ((options.ftrl_l1 != 0 || options.ftrl_l2 != 0 || options.ftrl_beta != 1) &&
      std::none_of(groups.begin(), groups.end(), is_ftrl)) {
    return Invalid(
        "--ftrl_l1, --ftrl_l2 and --ftrl_beta need ftrl as --optimizer or --table_optimizer");
  }
  return recipe;
}

float Recipe::Scheduled(float lr, int64_t step) const {
  const int64_t done = step - 1;
  double rate = lr;
  if (step < options_.warmup_steps) rate = rate * step / options_.warmup_steps;
  if (options_.lr_schedule == "cosine")
    rate *= (1 + std::cos(std::numbers::pi * done / total_steps_)) / 2;
  for (const int64_t milestone : options_.lr_milestones) {
    if (done >= milestone) rate *= options_.lr_gamma;
  }
  return rate;
}

v1::Hyperparameters Recipe::HyperparametersAt(int64_t step) const {
  v1::Hyperparameters hyperparameters;
  hyperparameters.set_clip_norm(options_.clip_norm);
  for (const Group& group : groups_) {
    *hyperparameters.add_groups() =
        OptimizerOf(options_, group.optimizer, Scheduled(group.lr, step));
  }
  return hyperparameters;
}

}  // namespace gradwire
