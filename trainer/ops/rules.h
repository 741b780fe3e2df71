// Each operator's shape rule, and the instructions that it comes down to. A rule gets as many
// inputs as its operator takes, and ids only if it works on ids.

#pragma once

#include "trainer/ops/lowering.h"

namespace gradwire::rules {

using Inputs = absl::Span<const Value>;
using Result = absl::StatusOr<Value>;

// layer_rules.cc
Result Linear(Lowering& lowering, const v1::Node& node, Inputs in);
Result MatMul(Lowering& lowering, const v1::Node& node, Inputs in);
Result Conv(Lowering& lowering, const v1::Node& node, Inputs in);
Result Pool(Lowering& lowering, const v1::Node& node, Inputs in);
Result BatchNorm(Lowering& lowering, const v1::Node& node, Inputs in);
Result LayerNorm(Lowering& lowering, const v1::Node& node, Inputs in);
Result Dropout(Lowering& lowering, const v1::Node& node, Inputs in);
Result Softmax(Lowering& lowering, const v1::Node& node, Inputs in);

// tensor_rules.cc
Result Unary(Lowering& lowering, const v1::Node& node, Inputs in);
Result Binary(Lowering& lowering, const v1::Node& node, Inputs in);
Result Reduce(Lowering& lowering, const v1::Node& node, Inputs in);
Result Concat(Lowering& lowering, const v1::Node& node, Inputs in);
Result Slice(Lowering& lowering, const v1::Node& node, Inputs in);
Result Gather(Lowering& lowering, const v1::Node& node, Inputs in);
Result Lookup(Lowering& lowering, const v1::Node& node, Inputs in);
Result Transpose(Lowering& lowering, const v1::Node& node, Inputs in);
Result Flatten(Lowering& lowering, const v1::Node& node, Inputs in);
Result Reshape(Lowering& lowering, const v1::Node& node, Inputs in);
Result Expand(Lowering& lowering, const v1::Node& node, Inputs in);
Result Identity(Lowering& lowering, const v1::Node& node, Inputs in);
Result Detach(Lowering& lowering, const v1::Node& node, Inputs in);
Result ToFloat(Lowering& lowering, const v1::Node& node, Inputs in);

// `x` in a new shape of as many elements, with its samples along `batch_axis`; no buffer yet.
Result Reshaped(const Value& x, const Shape& shape, int batch_axis, int64_t rows);

// A convolution's or a pool's sweeps over the height and the width. `x` has 3 or 4 axes.
absl::StatusOr<std::array<Sweep, 2>> PoolSweeps(const v1::Pool& pool, const Value& x);
absl::StatusOr<std::array<Sweep, 2>> ConvSweeps(const v1::Conv& conv, const Value& x,
                                                const Value& weight);

inline constexpr float kDefaultEpsilon = 1e-5f, kDefaultMomentum = 0.1f;

}  // namespace gradwire::rules
