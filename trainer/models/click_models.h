// The built-in models over lists of ids. docs/tables.md has their formulas.

#pragma once

#include "trainer/models/built_in.h"

namespace gradwire {

absl::StatusOr<v1::Program> Logistic(const ModelSizes& sizes);
absl::StatusOr<v1::Program> DeepFm(const ModelSizes& sizes);

}  // namespace gradwire
