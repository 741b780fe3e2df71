// Turns the model that a program has described into the plan of its job.

#pragma once

#include "common/plan/settings.h"
#include "common/plan/transpiler.h"
#include "common/rows/rows.h"
#include "gradwire/client.h"

namespace gradwire {

// What the Python package knows of a model beyond its ClientModel.
struct ModelDetails {
  // If not empty, one for each tensor: its rule, shape, order and type.
  std::vector<v1::TensorSpec> tensors;
  // What the tables start with. The ids are distinct, and rise.
  std::vector<Rows> rows;
  // The script holds state of the model itself, so it says when a due checkpoint is taken.
  bool takes_checkpoints = false;
};

// An error names the tensor, the table or the optimizer that is wrong.
absl::StatusOr<v1::Plan> PlanOf(TranspileOptions transpile, const ClientModel& model,
                                const ModelDetails& details);

// The kinds of a model's optimizers, which its checkpoints must agree with.
v1::Setting OptimizerKindsOf(const v1::Hyperparameters& hyperparameters);

}  // namespace gradwire
