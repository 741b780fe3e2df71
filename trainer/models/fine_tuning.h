// `--init_from`, `--freeze` and `--tables`. A pattern is a tensor's or a table's name, a module's
// ("layer1" for "layer1.0.weight"), or a shell pattern for either. One that matches nothing is an
// error.

#pragma once

#include <set>

#include "trainer/models/models.h"

namespace gradwire {

using Patterns = std::vector<std::string>;

bool Matches(const std::string& pattern, const std::string& name);

// Every parameter and table but those in `except` must be among the weights, with its shape. A
// table may also start from a matrix.
absl::Status InitializeFrom(SavedWeights weights, const Patterns& except, Model& model,
                            Notes& notes);

// Makes tables of the embeddings. Those that have stored values keep them as their first rows.
absl::Status UseTables(const Patterns& patterns, Model& model);

absl::Status Freeze(const Patterns& patterns, v1::Program& program);

// Gives each doubtful tensor that `train` matches its role. Returns the names of those that stay
// fixed: the ones that `freeze` matches, and the likely constants. Any other is an error.
absl::StatusOr<std::set<std::string>> SettleDoubts(const Patterns& freeze, const Patterns& train,
                                                   Model& model);

}  // namespace gradwire
