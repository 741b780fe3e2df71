// Arithmetic on int64 ids. It runs on the host before a step's kernels, so that a bad id is an
// error that names its sample, and no back end needs integer kernels.

#pragma once

#include <optional>
#include <string>

#include "trainer/ops/ops.h"

namespace gradwire {

// ids -> the same in [0, size), with negative ones counted from the end.
struct CheckIdsOp {
  // The middle axis holds the samples.
  Around axis;
  int64_t size = 0;
};

// ids -> their positions, sorted by id and then by position.
struct SortIdsOp {
  int64_t count = 0;
};

// ids -> floats.
struct ToFloatOp {
  int64_t count = 0;
};

using IdOp = std::variant<BinaryOp, CopyOp, ConcatOp, GatherOp, CheckIdsOp, SortIdsOp, ToFloatOp>;

struct IdError {
  std::string message;
  std::optional<int64_t> sample;
};

std::optional<IdError> RunIdOp(const IdOp& op, const std::vector<const void*>& inputs,
                               void* output);

}  // namespace gradwire
