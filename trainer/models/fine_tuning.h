// `--init_from` and `--freeze`. A pattern is a tensor's name, a module's ("layer1" for
// "layer1.0.weight"), or a shell pattern for either. One that matches nothing is an error.

#pragma once

#include "trainer/models/models.h"

namespace gradwire {

using Patterns = std::vector<std::string>;

// Every parameter but those in `except` must be among the weights, with its shape.
absl::Status InitializeFrom(SavedWeights weights, const Patterns& except, v1::Program& program,
                            Notes& notes);

absl::Status Freeze(const Patterns& patterns, v1::Program& program);

}  // namespace gradwire
