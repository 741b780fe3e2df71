#include "trainer/job/recipe.h"

#include <cmath>
#include <numbers>

#include "common/base/flags.h"
#include "common/optimizer/hyperparameters.h"

namespace gradwire {
namespace {

bool IsAdam(const JobOptions& options) {
  return options.optimizer == "adam" || options.optimizer == "adamw";
}

}  // namespace

absl::Status ValidateRecipe(const JobOptions& o) {
  GW_RETURN_IF_ERROR(CheckChoice("optimizer", o.optimizer, {"sgd", "adam", "adamw", "adagrad"}));
  GW_RETURN_IF_ERROR(
      CheckChoice("lr_schedule", o.lr_schedule, {"constant", "piecewise", "cosine"}));
  GW_RETURN_IF_ERROR(CheckRange("warmup_steps", o.warmup_steps, 0, INT64_MAX));
  if (o.optimizer != "sgd" && (o.momentum != 0 || o.nesterov)) {
    return Invalid("--momentum and --nesterov are for --optimizer=sgd, not ", o.optimizer);
  }
  if (o.lr_milestones.empty() == (o.lr_schedule == "piecewise")) {
    return Invalid("--lr_milestones and --lr_schedule=piecewise need each other");
  }
  for (const int64_t milestone : o.lr_milestones) {
    GW_RETURN_IF_ERROR(CheckRange("lr_milestones", milestone, 0, INT64_MAX));
  }
  if (!std::isfinite(o.lr_gamma) || o.lr_gamma < 0) {
    return Invalid("--lr_gamma must be finite and not negative, not ", o.lr_gamma);
  }
  const absl::Status status = ValidateHyperparameters(HyperparametersOf(o, BaseRate(o)));
  return status.ok() ? absl::OkStatus() : Invalid("--", status.message());
}

float BaseRate(const JobOptions& options) {
  return options.lr.value_or(IsAdam(options) ? 0.001f : 0.01f);
}

float RateAt(const JobOptions& options, int64_t step, int64_t total_steps) {
  const int64_t done = step - 1;
  double rate = BaseRate(options);
  if (step < options.warmup_steps) rate = rate * step / options.warmup_steps;
  if (options.lr_schedule == "cosine")
    rate *= (1 + std::cos(std::numbers::pi * done / total_steps)) / 2;
  for (const int64_t milestone : options.lr_milestones) {
    if (done >= milestone) rate *= options.lr_gamma;
  }
  return rate;
}

v1::Hyperparameters HyperparametersOf(const JobOptions& options, float lr) {
  v1::Hyperparameters hyperparameters;
  hyperparameters.set_clip_norm(options.clip_norm);
  v1::Optimizer& optimizer = *hyperparameters.add_groups();
  const auto with_rates = [&](auto* kind) {
    kind->set_lr(lr);
    kind->set_weight_decay(options.weight_decay);
    return kind;
  };
  // The constants are PyTorch's defaults.
  if (IsAdam(options)) {
    v1::Adam& adam = *with_rates(optimizer.mutable_adam());
    adam.set_beta1(0.9);
    adam.set_beta2(0.999);
    adam.set_eps(1e-8f);
    adam.set_decoupled(options.optimizer == "adamw");
  } else if (options.optimizer == "adagrad") {
    with_rates(optimizer.mutable_adagrad())->set_eps(1e-10f);
  } else {
    v1::Sgd& sgd = *with_rates(optimizer.mutable_sgd());
    sgd.set_momentum(options.momentum);
    sgd.set_nesterov(options.nesterov);
  }
  return hyperparameters;
}

}  // namespace gradwire
