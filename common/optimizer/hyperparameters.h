#pragma once

#include <optional>

#include "common/base/status.h"
#include "common/optimizer/kernels.h"
#include "proto/plan.pb.h"

namespace gradwire {

// An error's message begins with the name of the field, which is also that of its flag.
absl::Status ValidateHyperparameters(const v1::Hyperparameters& hyperparameters);

// That no group has changed its kind of optimizer, whose state would mean nothing to another.
absl::Status CheckSameKinds(const v1::Hyperparameters& before, const v1::Hyperparameters& now);

// That the optimizer can update the dense tensor of this name, which row-wise Adagrad cannot.
absl::Status CheckDenseOptimizer(absl::string_view tensor, const v1::Optimizer& optimizer);

// That every adopted tensor is an assigned float32 one among `tensors`, and has a dense optimizer.
absl::Status CheckAdopted(const google::protobuf::RepeatedPtrField<v1::TensorSpec>& tensors,
                          const v1::Hyperparameters& hyperparameters);

// The `count`th update, from 1, of a tensor in `group`. `sum_of_squares` is that of the whole
// model's merged gradient, and is read only if the step clips.
UpdateRule RuleFor(const v1::Hyperparameters& hyperparameters, uint32_t group, uint64_t count,
                   double sum_of_squares);

// How many numbers of state a valid optimizer keeps for each weight.
uint32_t StatesOf(const v1::Optimizer& optimizer);

// The error of an update whose result is not finite, because of `trainer`'s gradient if that is
// set.
absl::Status NotFinite(absl::string_view tensor, uint64_t step, std::optional<uint32_t> trainer);

}  // namespace gradwire
