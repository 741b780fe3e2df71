#include "common/optimizer/hyperparameters.h"

#include <algorithm>
#include <cmath>

#include "common/base/report.h"

namespace gradwire {
namespace {

absl::Status CheckNotNegative(absl::string_view name, float value) {
  if (std::isfinite(value) && value >= 0) return absl::OkStatus();
  return Invalid(name, " must be finite and not negative, not ", value);
}

template <typename Kind>
absl::Status CheckRates(const Kind& kind) {
  GW_RETURN_IF_ERROR(CheckNotNegative("lr", kind.lr()));
  return CheckNotNegative("weight_decay", kind.weight_decay());
}

absl::Status CheckAdagrad(const v1::Adagrad& adagrad) {
  GW_RETURN_IF_ERROR(CheckNotNegative("eps", adagrad.eps()));
  return CheckRates(adagrad);
}

absl::Status Validate(const v1::Optimizer& optimizer) {
  switch (optimizer.kind_case()) {
    case v1::Optimizer::kSgd:
      GW_RETURN_IF_ERROR(CheckNotNegative("momentum", optimizer.sgd().momentum()));
      if (optimizer.sgd().nesterov() && optimizer.sgd().momentum() == 0) {
        return Invalid("nesterov needs a momentum above 0");
      }
      return CheckRates(optimizer.sgd());
    case v1::Optimizer::kAdam:
      for (const double beta : {optimizer.adam().beta1(), optimizer.adam().beta2()}) {
        if (!(beta >= 0 && beta < 1)) return Invalid("beta must be from 0 to below 1, not ", beta);
      }
      GW_RETURN_IF_ERROR(CheckNotNegative("eps", optimizer.adam().eps()));
      return CheckRates(optimizer.adam());
    case v1::Optimizer::kAdagrad:
      return CheckAdagrad(optimizer.adagrad());
    case v1::Optimizer::kRowwiseAdagrad:
      return CheckAdagrad(optimizer.rowwise_adagrad());
    case v1::Optimizer::kFtrl:
      if (const float beta = optimizer.ftrl().beta(); !std::isfinite(beta) || beta <= 0) {
        return Invalid("ftrl_beta must be finite and above 0, not ", beta);
      }
      GW_RETURN_IF_ERROR(CheckNotNegative("ftrl_l1", optimizer.ftrl().l1()));
      GW_RETURN_IF_ERROR(CheckNotNegative("ftrl_l2", optimizer.ftrl().l2()));
      return CheckRates(optimizer.ftrl());
    case v1::Optimizer::KIND_NOT_SET:
      break;
  }
  return Invalid("optimizer is not one that this version knows");
}

UpdateRule RuleOf(const v1::Optimizer& optimizer, uint64_t count) {
  if (optimizer.has_sgd()) {
    const v1::Sgd& sgd = optimizer.sgd();
    return {Sgd{sgd.momentum(), sgd.nesterov()}, sgd.lr(), sgd.weight_decay()};
  }
  if (optimizer.has_adagrad()) {
    const v1::Adagrad& adagrad = optimizer.adagrad();
    return {Adagrad{adagrad.eps()}, adagrad.lr(), adagrad.weight_decay()};
  }
  if (optimizer.has_rowwise_adagrad()) {
    const v1::Adagrad& adagrad = optimizer.rowwise_adagrad();
    return {RowwiseAdagrad{adagrad.eps()}, adagrad.lr(), adagrad.weight_decay()};
  }
  if (optimizer.has_ftrl()) {
    const v1::Ftrl& ftrl = optimizer.ftrl();
    return {Ftrl{ftrl.beta(), ftrl.lr() * ftrl.l1(), ftrl.lr() * ftrl.l2()}, ftrl.lr(),
            ftrl.weight_decay()};
  }
  const v1::Adam& given = optimizer.adam();
  Adam adam{.eps = given.eps()};
  adam.mean_gain = 1 - given.beta1();
  adam.square_keep = given.beta2();
  adam.square_gain = 1 - given.beta2();
  adam.root_correction = std::sqrt(1 - std::pow(given.beta2(), count));
  if (given.decoupled()) adam.shrink = 1 - double{given.lr()} * given.weight_decay();
  const float lr = given.lr() / (1 - std::pow(given.beta1(), count));
  return {adam, lr, given.decoupled() ? 0 : given.weight_decay()};
}

}  // namespace

absl::Status ValidateHyperparameters(const v1::Hyperparameters& hyperparameters) {
  for (const v1::Optimizer& group : hyperparameters.groups()) GW_RETURN_IF_ERROR(Validate(group));
  return CheckNotNegative("clip_norm", hyperparameters.clip_norm());
}

absl::Status CheckSameKinds(const v1::Hyperparameters& before, const v1::Hyperparameters& now) {
  for (int i = 0; i < std::min(before.groups_size(), now.groups_size()); ++i) {
    if (before.groups(i).kind_case() != now.groups(i).kind_case()) {
      return Invalid("group ", i, " has changed its kind of optimizer");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckDenseOptimizer(absl::string_view tensor, const v1::Optimizer& optimizer) {
  if (!optimizer.has_rowwise_adagrad()) return absl::OkStatus();
  return Invalid("row-wise Adagrad is only for tables, and ", Printable(tensor),
                 " is a dense tensor");
}

absl::Status CheckAdopted(const google::protobuf::RepeatedPtrField<v1::TensorSpec>& tensors,
                          const v1::Hyperparameters& hyperparameters) {
  for (const auto& [tensor, group] : hyperparameters.adopted()) {
    if (tensor >= uint32_t(tensors.size()))
      return Invalid("there is no tensor ", tensor, " to adopt");
    if (tensors[tensor].rule() != v1::TensorSpec::RULE_ASSIGN || !tensors[tensor].dtype().empty())
      return Invalid("tensor ", tensor, " cannot be adopted: it is not an assigned float32 tensor");
    if (group >= uint32_t(hyperparameters.groups_size()))
      return Invalid("there is no optimizer ", group, " to adopt tensor ", tensor);
    GW_RETURN_IF_ERROR(CheckDenseOptimizer(tensors[tensor].name(), hyperparameters.groups(group)));
  }
  return absl::OkStatus();
}

UpdateRule RuleFor(const v1::Hyperparameters& hyperparameters, uint32_t group, uint64_t count,
                   double sum_of_squares) {
  UpdateRule rule = RuleOf(hyperparameters.groups(group), count);
  if (hyperparameters.clip_norm() > 0)
    rule.scale = std::min(1.0, hyperparameters.clip_norm() / (std::sqrt(sum_of_squares) + 1e-6));
  return rule;
}

uint32_t StatesOf(const v1::Optimizer& optimizer) { return RuleOf(optimizer, 1).slots(); }

absl::Status NotFinite(absl::string_view tensor, uint64_t step, std::optional<uint32_t> trainer) {
  if (!trainer)
    return Invalid("the update of ", tensor, " overflows at step ", step, "; try a lower --lr");
  return Invalid("trainer ", *trainer, "'s gradient of ", tensor, " is NaN or infinite at step ",
                 step);
}

}  // namespace gradwire
