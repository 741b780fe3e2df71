#include "common/optimizer/hyperparameters.h"

#include <algorithm>
#include <cmath>

namespace gradwire {
namespace {

absl::Status CheckNotNegative(absl::string_view name, float value) {
  if (std::isfinite(value) && value >= 0) return absl::OkStatus();
  return Invalid(name, " must be finite and not negative, not ", value);
}

}  // namespace

absl::Status ValidateHyperparameters(const v1::Hyperparameters& hyperparameters) {
  for (const v1::Optimizer& group : hyperparameters.groups()) {
    if (!group.has_sgd()) return Invalid("optimizer is not one that this version knows");
    const v1::Sgd& sgd = group.sgd();
    GW_RETURN_IF_ERROR(CheckNotNegative("lr", sgd.lr()));
    GW_RETURN_IF_ERROR(CheckNotNegative("momentum", sgd.momentum()));
    GW_RETURN_IF_ERROR(CheckNotNegative("weight_decay", sgd.weight_decay()));
    if (sgd.nesterov() && sgd.momentum() == 0) return Invalid("nesterov needs a momentum above 0");
  }
  return CheckNotNegative("clip_norm", hyperparameters.clip_norm());
}

SgdRule RuleFor(const v1::Hyperparameters& hyperparameters, uint32_t group, double sum_of_squares) {
  const v1::Sgd& sgd = hyperparameters.groups(group).sgd();
  SgdRule rule{sgd.lr(), sgd.momentum(), sgd.nesterov(), sgd.weight_decay()};
  if (hyperparameters.clip_norm() > 0) {
    rule.scale = std::min(1.0, hyperparameters.clip_norm() / (std::sqrt(sum_of_squares) + 1e-6));
  }
  return rule;
}

absl::Status NotFinite(absl::string_view tensor, uint64_t step, std::optional<uint32_t> trainer) {
  if (!trainer)
    return Invalid("the update of ", tensor, " overflows at step ", step, "; try a lower --lr");
  return Invalid("trainer ", *trainer, "'s gradient of ", tensor, " is NaN or infinite at step ",
                 step);
}

}  // namespace gradwire
