#pragma once

#include <vector>

#include "common/tensor/shape.h"
#include "proto/program.pb.h"
#include "trainer/ops/ops.h"

namespace gradwire {

struct ResolvedOp {
  Op op;
  Shape output;
};

// Checks a node against the valid shapes of its inputs. The first input has the batch axis.
absl::StatusOr<ResolvedOp> ResolveOp(const v1::Node& node, const std::vector<Shape>& inputs);

}  // namespace gradwire
