#pragma once

#include <optional>

#include "trainer/ops/lowering.h"

namespace gradwire {

// The value of `--loss`.
absl::StatusOr<Loss> ParseLoss(absl::string_view name);

// The value of `--precision`.
absl::StatusOr<DType> ParsePrecision(absl::string_view name);

// The instructions that the output depends on, then the loss if there is one, and in training the
// reverse pass. A program with no inputs counts as one sample. An error names the piece at fault.
absl::StatusOr<Graph> Compile(const v1::Program& program, const LoweringOptions& options = {},
                              std::optional<Loss> loss = {});

// Whether it has inputs, and compiles.
absl::Status ValidateProgram(const v1::Program& program);

}  // namespace gradwire
