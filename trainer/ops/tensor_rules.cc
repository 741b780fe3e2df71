// The rules of the operators that work on elements, or move them.

#include <algorithm>
#include <cmath>

#include "trainer/ops/rules.h"

namespace gradwire::rules {
namespace {

Value InRowMajor(const Value& type, int buffer) {
  return Lowering::Placed(type, buffer, RowMajor(type.rank()));
}

// A row-major result of an operator that moves floats and ids alike.
template <typename Move>
Result Moved(Lowering& lowering, const Move& op, const std::vector<int>& inputs, const Value& out) {
  if (!out.ids) return InRowMajor(out, lowering.graph().Emit(op, inputs, {out.count()}));
  GW_ASSIGN_OR_RETURN(const int buffer, lowering.EmitIds(op, inputs, out.count()));
  return InRowMajor(out, buffer);
}

// Replaces the one -1 in `shape` with 1, and returns its axis.
absl::StatusOr<int> TakeOpenAxis(Shape& shape) {
  const auto open = std::find(shape.begin(), shape.end(), -1);
  if (open != shape.end()) *open = 1;
  GW_RETURN_IF_ERROR(ValidateShape(shape));
  return open == shape.end() ? Value::kUnbatched : open - shape.begin();
}

}  // namespace

Result Unary(Lowering& lowering, const v1::Node& node, Inputs in) {
  const v1::Unary& unary = node.unary();
  if (unary.function() == 0 || !v1::Unary::Function_IsValid(unary.function())) {
    return Invalid("it names no function");
  }
  if (std::isnan(unary.alpha()) || std::isnan(unary.beta())) return Invalid("alpha or beta is NaN");
  return lowering.Apply(
      {static_cast<Function::Kind>(unary.function()), unary.alpha(), unary.beta()}, in[0]);
}

Result Binary(Lowering& lowering, const v1::Node& node, Inputs in) {
  const int function = node.binary().function();
  if (function == 0 || !v1::Binary::Function_IsValid(function)) {
    return Invalid("it names no function");
  }
  return lowering.Combine(static_cast<Arithmetic>(function), in[0], in[1]);
}

Result Reduce(Lowering& lowering, const v1::Node& node, Inputs in) {
  const Value& x = in[0];
  Value out = x;
  std::vector<bool> named(x.rank());
  for (const int64_t given : node.reduce().axes()) {
    GW_ASSIGN_OR_RETURN(const int axis, x.AxisWithinSample(given));
    named[axis] = true;
    out.shape[axis] = 1;
  }
  const std::vector<int> order = x.Order();
  Shape stored;
  std::vector<bool> summed;
  for (const int axis : order) {
    stored.push_back(x.shape[axis]);
    summed.push_back(named[axis]);
  }
  const float scale = node.reduce().mean() ? 1.0 * out.count() / x.count() : 1;
  out = Lowering::Placed(out, lowering.graph().EmitSum(x.buffer, stored, summed, scale), order);
  for (int axis = x.rank() - 1; axis >= 0 && !node.reduce().keep_axes(); --axis) {
    if (named[axis]) out = out.WithoutAxis(axis);
  }
  return out;
}

Result Concat(Lowering& lowering, const v1::Node& node, Inputs in) {
  GW_ASSIGN_OR_RETURN(const int axis, in[0].AxisWithinSample(node.concat().axis()));
  Value out = in[0];
  out.shape[axis] = 0;
  for (const Value& x : in) {
    Shape shape = x.shape;
    if (x.rank() == out.rank()) shape[axis] = out.shape[axis];
    if (shape != out.shape || x.ids != out.ids || x.batch_axis != out.batch_axis ||
        x.batch_stride != out.batch_stride) {
      return Invalid(x.Describe(), x.ids == out.ids ? "" : " of another type",
                     " cannot be joined to ", in[0].Describe(), " along axis ", axis);
    }
    out.shape[axis] += x.shape[axis];
  }
  GW_RETURN_IF_ERROR(ValidateShape(out.shape));
  const std::vector<int> order = in[0].Order();
  ConcatOp op{.outer = 1};
  for (int i = 0; order[i] != axis; ++i) op.outer *= out.shape[order[i]];
  std::vector<int> inputs;
  for (const Value& x : in) {
    inputs.push_back(lowering.Arrange(x, order).buffer);
    op.widths.push_back(x.count() / op.outer);
  }
  GW_ASSIGN_OR_RETURN(out, Moved(lowering, op, inputs, out));
  return Lowering::Placed(out, out.buffer, order);
}

Result Slice(Lowering& lowering, const v1::Node& node, Inputs in) {
  const v1::Slice& slice = node.slice();
  const Value& x = in[0];
  GW_ASSIGN_OR_RETURN(const int axis, x.AxisWithinSample(slice.axis()));
  const int64_t step = slice.step() == 0 || slice.count() == 1 ? 1 : slice.step();
  const double last = slice.start() + (slice.count() - 1.0) * step;
  if (slice.count() < 1 || std::min<double>(slice.start(), last) < 0 ||
      std::max<double>(slice.start(), last) >= x.shape[axis]) {
    return Invalid("the slice is empty, or outside axis ", axis, " of ", x.Describe());
  }
  Value out = x;
  out.shape[axis] = slice.count();
  const std::vector<int> order = x.Order();
  CopyOp copy{.offset = slice.start() * x.strides[axis]};
  for (const int a : order) {
    copy.shape.push_back(out.shape[a]);
    copy.strides.push_back(x.strides[a] * (a == axis ? step : 1));
  }
  return Lowering::Placed(out, lowering.EmitCopy(x, copy), order);
}

Result Gather(Lowering& lowering, const v1::Node& node, Inputs in) {
  const Value &x = in[0], &ids = in[1];
  GW_ASSIGN_OR_RETURN(const int axis, x.AxisWithinSample(node.gather().axis()));
  if (!ids.ids) return Invalid("its second input holds floats, not ids");
  if (x.batched() && ids.batched()) return MixesSamples(x);
  Value out = ids.batched() ? ids : x;
  out.ids = x.ids;
  out.shape = x.shape;
  out.shape.insert(out.shape.erase(out.shape.begin() + axis), ids.shape.begin(), ids.shape.end());
  GW_RETURN_IF_ERROR(ValidateShape(out.shape));
  if (ids.batched()) out.batch_axis += axis;
  if (x.batch_axis > axis) out.batch_axis += ids.rank() - 1;
  GW_ASSIGN_OR_RETURN(
      const int checked,
      lowering.EmitIds(CheckIdsOp{ids.AroundSamples(lowering.options().rows), x.shape[axis]},
                       {lowering.Plain(ids).buffer}, ids.count()));
  return Moved(lowering, GatherOp{x.AroundAxis(axis), ids.count()},
               {lowering.Plain(x).buffer, checked}, out);
}

Result Lookup(Lowering& lowering, const v1::Node& node, Inputs in) {
  const v1::Lookup& lookup = node.lookup();
  const Value& ids = in[0];
  if (!ids.ids) return Invalid("its input holds floats, not ids");
  if (!v1::Lookup::Pooling_IsValid(lookup.pooling()) || (!ids.list && lookup.pooling() != 0)) {
    return Invalid("its pooling is unknown, or its input is no list");
  }
  GW_ASSIGN_OR_RETURN(const Lowering::Table table, lowering.FindTable(lookup.table()));
  Value out = ids;
  out.ids = out.list = false;
  out.shape.push_back(table.width);
  GW_RETURN_IF_ERROR(ValidateShape(out.shape));
  const int source = lowering.Plain(ids).buffer;
  Graph& graph = lowering.graph();
  const int buffer = graph.AddBuffer(
      {.kind = Graph::Buffer::kFromHost, .count = out.count(), .needs_gradient = !table.frozen});
  graph.lookups.push_back({table.index, source, ids.list, lookup.pooling(), buffer});
  return InRowMajor(out, buffer);
}

Result Transpose(Lowering&, const v1::Node& node, Inputs in) {
  const Value& x = in[0];
  const auto& order = node.transpose().order();
  const std::vector<int> axes = RowMajor(x.rank());
  if (!std::is_permutation(order.begin(), order.end(), axes.begin(), axes.end())) {
    return Invalid("its order must list each axis of ", x.Describe(), " once");
  }
  Value out = x;
  for (const int axis : axes) {
    out.shape[axis] = x.shape[order[axis]];
    out.strides[axis] = x.strides[order[axis]];
    if (order[axis] == x.batch_axis) out.batch_axis = axis;
  }
  return out;
}

Result Reshaped(const Value& x, const Shape& shape, int batch_axis, int64_t rows) {
  Value out{.shape = shape, .ids = x.ids};
  if (x.batched() && batch_axis != Value::kUnbatched) out.batch_axis = batch_axis;
  if (out.count() != x.count() || x.batched() != out.batched()) {
    return Invalid(x.Describe(), " cannot take the shape ", out.Describe());
  }
  if (!x.batched()) return out;
  const Around samples = x.AroundSamples(rows), axis = out.AroundAxis(batch_axis);
  if (samples.outer % axis.outer != 0 || samples.inner % axis.inner != 0) return MixesSamples(x);
  out.batch_stride = samples.inner / axis.inner;
  return out;
}

Result Flatten(Lowering& lowering, const v1::Node&, Inputs in) {
  const Value& x = in[0];
  GW_RETURN_IF_ERROR(x.Axis(0).status());
  if (x.batch_axis > 0) return MixesSamples(x);
  Value out = x;
  out.shape = {x.shape[0], x.count() / x.shape[0]};
  return InRowMajor(out, lowering.Plain(x).buffer);
}

Result Reshape(Lowering& lowering, const v1::Node& node, Inputs in) {
  Shape shape(node.reshape().shape().begin(), node.reshape().shape().end());
  GW_ASSIGN_OR_RETURN(const int open, TakeOpenAxis(shape));
  if (open != Value::kUnbatched) {
    shape[open] = std::max<int64_t>(1, in[0].count() / ElementCount(shape));
  }
  GW_ASSIGN_OR_RETURN(const Value out, Reshaped(in[0], shape, open, lowering.options().rows));
  return InRowMajor(out, lowering.Plain(in[0]).buffer);
}

Result Expand(Lowering& lowering, const v1::Node& node, Inputs in) {
  Value wanted{.shape = {node.expand().shape().begin(), node.expand().shape().end()}};
  GW_ASSIGN_OR_RETURN(wanted.batch_axis, TakeOpenAxis(wanted.shape));
  if (wanted.batched()) wanted.shape[wanted.batch_axis] = lowering.options().rows;
  GW_RETURN_IF_ERROR(ValidateShape(wanted.shape));
  GW_ASSIGN_OR_RETURN(Value out, Broadcast(in[0], wanted));
  out.ids = in[0].ids;
  return InRowMajor(out, lowering.Expanded(in[0], out.shape));
}

Result Identity(Lowering&, const v1::Node&, Inputs in) { return in[0]; }

Result Detach(Lowering& lowering, const v1::Node& node, Inputs in) {
  const Value& x = in[0];
  if (in.size() == 2 &&
      (x.ids || !in[1].ids || x.rank() == 0 ||
       in[1].shape != Shape(x.shape.begin(), x.shape.end() - 1) ||
       in[1].batch_axis != x.batch_axis || in[1].batch_stride != x.batch_stride)) {
    return Invalid("its second input must hold an id for each row of ", x.Describe());
  }
  Graph& graph = lowering.graph();
  if (!lowering.options().training || !graph.buffers[x.buffer].needs_gradient) return x;
  Value fixed = x;
  fixed.buffer = graph.Emit(CopyOp{{x.count()}, {1}, 0, x.count()}, {x.buffer}, {x.count()});
  graph.buffers[fixed.buffer].needs_gradient = false;
  if (in.size() == 1) return fixed;

  // fixed + (x - fixed) * kept equals x, and has the slope `kept`, which is 0 for the padding id.
  using enum Arithmetic;
  const Value padding{.ids = true,
                      .buffer = graph.AddBuffer({.kind = Graph::Buffer::kConstant,
                                                 .count = 1,
                                                 .type = DType::kInt64,
                                                 .words = {node.detach().padding_id()}})};
  GW_ASSIGN_OR_RETURN(const Value offsets, lowering.Combine(kSub, in[1], padding));
  GW_ASSIGN_OR_RETURN(Value kept, ToFloat(lowering, node, {offsets}));
  kept = lowering.Apply({Function::kClip, 0, 1}, lowering.Apply({Function::kAbs}, kept));
  kept.shape.push_back(1);
  kept.strides.push_back(1);
  GW_ASSIGN_OR_RETURN(const Value zeros, lowering.Combine(kSub, x, fixed));
  GW_ASSIGN_OR_RETURN(const Value masked, lowering.Combine(kMul, zeros, kept));
  return lowering.Combine(kAdd, fixed, masked);
}

Result ToFloat(Lowering& lowering, const v1::Node&, Inputs in) {
  if (!in[0].ids) return in[0];
  Value out = in[0];
  out.ids = false;
  GW_ASSIGN_OR_RETURN(out.buffer,
                      lowering.EmitIds(ToFloatOp{out.count()}, {out.buffer}, out.count()));
  return out;
}

}  // namespace gradwire::rules
