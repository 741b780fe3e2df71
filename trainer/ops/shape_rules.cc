#include "trainer/ops/shape_rules.h"

#include <array>

#include "common/base/report.h"

namespace gradwire {
namespace {

using Shapes = std::vector<Shape>;
using List = google::protobuf::RepeatedField<int64_t>;
using Pair = std::array<int64_t, 2>;

// With the batch axis by name, since its size is not the program's.
std::string FormatBatched(const Shape& shape) {
  std::string text = "[batch";
  for (size_t i = 1; i < shape.size(); ++i) absl::StrAppend(&text, ", ", shape[i]);
  return text + "]";
}

absl::Status CheckUnary(const Shapes& inputs) {
  return inputs.size() == 1 ? absl::OkStatus() : Invalid("it takes 1 input, not ", inputs.size());
}

absl::Status CheckRank(const Shape& x, size_t rank) {
  if (x.size() == rank) return absl::OkStatus();
  return Invalid("it needs an input of ", rank, " axes, not ", FormatBatched(x));
}

// For x, weight and perhaps a bias, where weight is [out, x's second axis, ...].
absl::Status CheckWeighted(const Shapes& inputs, size_t rank) {
  if (inputs.size() != 2 && inputs.size() != 3) {
    return Invalid("it takes an input, a weight and perhaps a bias, not ",
                   Count(inputs.size(), "input"));
  }
  const Shape &x = inputs[0], &weight = inputs[1];
  GW_RETURN_IF_ERROR(CheckRank(x, rank));
  if (weight.size() != rank || weight[1] != x[1]) {
    return Invalid("weight ", FormatShape(weight), " does not fit input ", FormatBatched(x));
  }
  if (inputs.size() == 3 && inputs[2] != Shape{weight[0]}) {
    return Invalid("bias ", FormatShape(inputs[2]), " does not fit weight ", FormatShape(weight));
  }
  return absl::OkStatus();
}

absl::StatusOr<Pair> ReadPair(absl::string_view name, const List& list, Pair fallback,
                              int64_t min) {
  constexpr int64_t kMax = 1 << 20;
  if (list.size() > 2) return Invalid(name, " has more than 2 values");
  const Pair pair = list.empty() ? fallback : Pair{list[0], list[list.size() - 1]};
  for (const int64_t value : pair) {
    if (value < min || value > kMax) return Invalid(name, " must be from ", min, " to ", kMax);
  }
  return pair;
}

absl::StatusOr<Sweep> MakeSweep(const Shape& x, int axis, Pair kernel, Pair stride, Pair padding) {
  Sweep sweep{x[2 + axis], 0, kernel[axis], stride[axis], padding[axis]};
  const int64_t slack = sweep.in + 2 * sweep.padding - sweep.kernel;
  if (slack < 0) {
    return Invalid("a ", kernel[0], "x", kernel[1], " window does not fit input ",
                   FormatBatched(x));
  }
  sweep.out = slack / sweep.stride + 1;
  return sweep;
}

absl::StatusOr<ResolvedOp> ResolveLinear(const Shapes& inputs) {
  GW_RETURN_IF_ERROR(CheckWeighted(inputs, 2));
  const LinearOp op{inputs[0][0], inputs[0][1], inputs[1][0], inputs.size() == 3};
  return ResolvedOp{op, {op.rows, op.out}};
}

absl::StatusOr<ResolvedOp> ResolveConv(const v1::Conv& conv, const Shapes& inputs) {
  GW_RETURN_IF_ERROR(CheckWeighted(inputs, 4));
  const Shape &x = inputs[0], &weight = inputs[1];
  const Pair kernel = {weight[2], weight[3]};
  GW_ASSIGN_OR_RETURN(const Pair stride, ReadPair("stride", conv.stride(), {1, 1}, 1));
  GW_ASSIGN_OR_RETURN(const Pair padding, ReadPair("padding", conv.padding(), {0, 0}, 0));
  ConvOp op{x[0], x[1], weight[0], {}, {}, inputs.size() == 3};
  GW_ASSIGN_OR_RETURN(op.height, MakeSweep(x, 0, kernel, stride, padding));
  GW_ASSIGN_OR_RETURN(op.width, MakeSweep(x, 1, kernel, stride, padding));
  return ResolvedOp{op, {op.batch, op.out_channels, op.height.out, op.width.out}};
}

absl::StatusOr<ResolvedOp> ResolveMaxPool(const v1::MaxPool& pool, const Shapes& inputs) {
  GW_RETURN_IF_ERROR(CheckUnary(inputs));
  const Shape& x = inputs[0];
  GW_RETURN_IF_ERROR(CheckRank(x, 4));
  GW_ASSIGN_OR_RETURN(const Pair kernel, ReadPair("kernel", pool.kernel(), {0, 0}, 1));
  GW_ASSIGN_OR_RETURN(const Pair stride, ReadPair("stride", pool.stride(), kernel, 1));
  GW_ASSIGN_OR_RETURN(const Pair padding, ReadPair("padding", pool.padding(), {0, 0}, 0));
  if (2 * padding[0] > kernel[0] || 2 * padding[1] > kernel[1]) {
    return Invalid("padding must be at most half of kernel");
  }
  MaxPoolOp op{x[0], x[1]};
  GW_ASSIGN_OR_RETURN(op.height, MakeSweep(x, 0, kernel, stride, padding));
  GW_ASSIGN_OR_RETURN(op.width, MakeSweep(x, 1, kernel, stride, padding));
  return ResolvedOp{op, {op.batch, op.channels, op.height.out, op.width.out}};
}

absl::StatusOr<ResolvedOp> ResolveRelu(const Shapes& inputs) {
  GW_RETURN_IF_ERROR(CheckUnary(inputs));
  return ResolvedOp{ReluOp{ElementCount(inputs[0])}, inputs[0]};
}

absl::StatusOr<ResolvedOp> ResolveFlatten(const Shapes& inputs) {
  GW_RETURN_IF_ERROR(CheckUnary(inputs));
  const Shape& x = inputs[0];
  const int64_t width = ElementCount(x) / x[0], channels = x.size() > 1 ? x[1] : 1;
  return ResolvedOp{FlattenOp{x[0], channels, width / channels}, {x[0], width}};
}

}  // namespace

absl::StatusOr<ResolvedOp> ResolveOp(const v1::Node& node, const Shapes& inputs) {
  switch (node.op_case()) {
    case v1::Node::kLinear:
      return ResolveLinear(inputs);
    case v1::Node::kConv:
      return ResolveConv(node.conv(), inputs);
    case v1::Node::kRelu:
      return ResolveRelu(inputs);
    case v1::Node::kMaxPool:
      return ResolveMaxPool(node.max_pool(), inputs);
    case v1::Node::kFlatten:
      return ResolveFlatten(inputs);
    case v1::Node::OP_NOT_SET:
      break;
  }
  return Invalid("it has no operator");
}

}  // namespace gradwire
