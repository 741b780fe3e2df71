// The rules of the operators that make up layers.

#include <array>
#include <cmath>

#include "common/base/fingerprint.h"
#include "trainer/ops/rules.h"

namespace gradwire::rules {
namespace {

using List = google::protobuf::RepeatedField<int64_t>;
// For the height and the width.
using Pair = std::array<int64_t, 2>;
using Sweeps = std::array<Sweep, 2>;

std::vector<int> ChannelsLast(int rank) {
  std::vector<int> order = RowMajor(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

absl::Status CheckVector(absl::string_view name, const Value& value, int64_t size) {
  if (!value.batched() && value.shape == Shape{size}) return absl::OkStatus();
  return Invalid(name, " is ", value.Describe(), ", not [", size, "]");
}

absl::Status CheckImage(const Value& x) {
  if (x.rank() != 3 && x.rank() != 4) {
    return Invalid("it needs an input of 3 or 4 axes, not ", x.Describe());
  }
  return x.batch_axis > 0 ? MixesSamples(x) : absl::OkStatus();
}

absl::StatusOr<float> Epsilon(bool given, float epsilon) {
  if (!given) return kDefaultEpsilon;
  if (epsilon >= 0 && std::isfinite(epsilon)) return epsilon;
  return Invalid("epsilon must be finite and not negative");
}

// An input with no height has a height of 1, along which every list has the value `min`.
absl::StatusOr<Pair> ReadPair(absl::string_view name, const List& list, const Value& x,
                              Pair fallback, int64_t min) {
  constexpr int64_t kMax = 1 << 20;
  if (list.size() > x.rank() - 2) return Invalid(name, " has too many values for ", x.Describe());
  Pair pair = list.empty() ? fallback : Pair{list[0], list[list.size() - 1]};
  if (x.rank() == 3) pair[0] = min;
  for (const int64_t value : pair) {
    if (value < min || value > kMax) return Invalid(name, " must be from ", min, " to ", kMax);
  }
  return pair;
}

template <typename Attributes>
absl::StatusOr<Sweeps> MakeSweeps(const Attributes& a, const Value& x, Pair kernel,
                                  Pair default_stride, bool ceil) {
  GW_ASSIGN_OR_RETURN(const Pair stride, ReadPair("stride", a.stride(), x, default_stride, 1));
  GW_ASSIGN_OR_RETURN(const Pair begin, ReadPair("padding", a.padding(), x, {0, 0}, 0));
  GW_ASSIGN_OR_RETURN(const Pair end, ReadPair("padding_end", a.padding_end(), x, begin, 0));
  GW_ASSIGN_OR_RETURN(const Pair dilation, ReadPair("dilation", a.dilation(), x, {1, 1}, 1));
  const Pair in = {x.rank() == 4 ? x.shape[2] : 1, x.shape.back()};
  Sweeps sweeps;
  for (int i = 0; i < 2; ++i) {
    Sweep& s = sweeps[i] = {in[i], 0, kernel[i], stride[i], begin[i], end[i], dilation[i]};
    const int64_t slack = s.in + s.padding + s.padding_end - s.span() + (ceil ? s.stride - 1 : 0);
    if (slack < 0) {
      return Invalid("a window of ", s.span(), " does not fit input ", x.Describe());
    }
    s.out = slack / s.stride + 1;
    if (ceil && s.Source(s.out - 1, 0) >= s.in) --s.out;
  }
  return sweeps;
}

Result ImageOf(Value x, int64_t channels, const Sweeps& sweeps) {
  x.shape[1] = channels;
  x.shape[2] = sweeps[0].out;
  x.shape.back() = sweeps[1].out;
  GW_RETURN_IF_ERROR(ValidateShape(x.shape));
  return x;
}

Value SwapLastAxes(Value value) {
  const int last = value.rank() - 1;
  std::swap(value.shape[last], value.shape[last - 1]);
  std::swap(value.strides[last], value.strides[last - 1]);
  if (value.batch_axis >= last - 1) value.batch_axis = 2 * last - 1 - value.batch_axis;
  return value;
}

Result Multiply(Lowering& lowering, const Value& left, const Value& right, const Value* bias) {
  if (left.rank() == 0 || right.rank() == 0) return Invalid("it cannot multiply a scalar");
  const Value a = left.rank() == 1 ? left.WithRank(2) : left;
  const Value b = right.rank() == 1 ? SwapLastAxes(right.WithRank(2)) : right;
  GW_RETURN_IF_ERROR(a.AxisWithinSample(-1).status());
  GW_RETURN_IF_ERROR(b.AxisWithinSample(-2).status());
  ProductOp op{.m = a.shape[a.rank() - 2], .n = b.shape.back(), .k = a.shape.back()};
  if (b.shape[b.rank() - 2] != op.k) {
    return Invalid(left.Describe(), " cannot be multiplied by ", right.Describe());
  }
  Value column = a, row = b;
  column.shape.back() = row.shape[b.rank() - 2] = 1;
  GW_ASSIGN_OR_RETURN(Value out, Broadcast(column, row));

  std::vector<int> inputs;
  if (b.rank() == 2) {
    // Weights are read where they lie, transposed or not.
    op.m = a.count() / op.k;
    op.transpose_b = b.strides[0] < b.strides[1];
    inputs = {lowering.Plain(a).buffer, b.buffer};
  } else {
    op.batches = out.count() / op.m / op.n;
    Shape a_shape = out.shape, b_shape = out.shape;
    a_shape.back() = b_shape[out.rank() - 2] = op.k;
    GW_RETURN_IF_ERROR(ValidateShape(a_shape));
    GW_RETURN_IF_ERROR(ValidateShape(b_shape));
    inputs = {lowering.Expanded(a, a_shape), lowering.Expanded(b, b_shape)};
  }
  if (bias != nullptr) inputs.push_back(bias->buffer);
  op.has_bias = bias != nullptr;
  const int buffer = lowering.graph().Emit(op, inputs, {out.count()});
  out = Lowering::Placed(out, buffer, RowMajor(out.rank()));
  if (left.rank() == 1) out = out.WithoutAxis(out.rank() - 2);
  return right.rank() == 1 ? out.WithoutAxis(out.rank() - 1) : out;
}

// The samples of a batch of vectors count as the pixels of one image.
Images ImagesOf(const Value& x) {
  const Images images{x.shape[0], x.count() / x.shape[0] / x.shape[1], x.shape[1]};
  return images.pixels > 1 ? images : Images{1, images.samples, images.channels};
}

// Channels-last x with `lines` applied to it.
Value ApplyLines(Graph& graph, Value x, int lines) {
  x.buffer = graph.Emit(AffineOp{ImagesOf(x)}, {x.buffer, lines, graph.Absent(), graph.Absent()},
                        {x.count()});
  return x;
}

// Normalizes by the stored statistics. In training that is plain arithmetic, which has gradients.
Result FixedBatchNorm(Lowering& lowering, Inputs in, float epsilon) {
  const auto over_channels = [&](Value vector) {
    vector.shape.resize(in[0].rank() - 1, 1);
    vector.strides.resize(in[0].rank() - 1, 1);
    return vector;
  };
  using enum Arithmetic;
  GW_ASSIGN_OR_RETURN(const Value variance,
                      lowering.Combine(kAdd, in[4], lowering.Scalar(epsilon)));
  GW_ASSIGN_OR_RETURN(const Value factor,
                      lowering.Combine(kDiv, in[1], lowering.Apply({Function::kSqrt}, variance)));
  if (!lowering.options().training) {
    const int64_t channels = in[0].shape[1];
    const int lines =
        lowering.graph().Emit(ConcatOp{1, Sizes(3, channels)},
                              {in[3].buffer, factor.buffer, in[2].buffer}, {3 * channels});
    return ApplyLines(lowering.graph(), lowering.Arrange(in[0], ChannelsLast(in[0].rank())), lines);
  }
  GW_ASSIGN_OR_RETURN(const Value scaled_mean, lowering.Combine(kMul, in[3], factor));
  GW_ASSIGN_OR_RETURN(const Value shift, lowering.Combine(kSub, in[2], scaled_mean));
  GW_ASSIGN_OR_RETURN(const Value scaled, lowering.Combine(kMul, in[0], over_channels(factor)));
  return lowering.Combine(kAdd, scaled, over_channels(shift));
}

}  // namespace

Result Linear(Lowering& lowering, const v1::Node&, Inputs in) {
  const Value &x = in[0], &weight = in[1];
  if (x.rank() == 0 || weight.rank() != 2 || weight.batched() ||
      weight.shape[1] != x.shape.back()) {
    return Invalid("weight ", weight.Describe(), " does not fit input ", x.Describe());
  }
  if (in.size() == 3) GW_RETURN_IF_ERROR(CheckVector("bias", in[2], weight.shape[0]));
  return Multiply(lowering, x, SwapLastAxes(weight), in.size() == 3 ? &in[2] : nullptr);
}

Result MatMul(Lowering& lowering, const v1::Node&, Inputs in) {
  return Multiply(lowering, in[0], in[1], nullptr);
}

absl::StatusOr<Sweeps> ConvSweeps(const v1::Conv& conv, const Value& x, const Value& weight) {
  GW_RETURN_IF_ERROR(CheckImage(x));
  const int64_t groups = conv.groups() == 0 ? 1 : conv.groups();
  if (weight.rank() != x.rank() || weight.batched() || groups < 1 || x.shape[1] % groups != 0 ||
      weight.shape[0] % groups != 0 || weight.shape[1] != x.shape[1] / groups) {
    return Invalid("weight ", weight.Describe(), " does not fit input ", x.Describe(),
                   groups == 1 ? "" : absl::StrCat(" in ", groups, " groups"));
  }
  return MakeSweeps(conv, x, {x.rank() == 4 ? weight.shape[2] : 1, weight.shape.back()}, {1, 1},
                    false);
}

Result Conv(Lowering& lowering, const v1::Node& node, Inputs in) {
  const Value &x = in[0], &weight = in[1];
  GW_ASSIGN_OR_RETURN(const Sweeps sweeps, ConvSweeps(node.conv(), x, weight));
  const ConvOp op{.batch = x.shape[0],
                  .groups = x.shape[1] / weight.shape[1],
                  .in_channels = x.shape[1],
                  .out_channels = weight.shape[0],
                  .height = sweeps[0],
                  .width = sweeps[1],
                  .has_bias = in.size() == 3};
  if (op.has_bias) GW_RETURN_IF_ERROR(CheckVector("bias", in[2], op.out_channels));
  GW_ASSIGN_OR_RETURN(const Value out, ImageOf(x, op.out_channels, sweeps));
  const std::vector<int> order = ChannelsLast(x.rank());
  std::vector<int> inputs = {lowering.Arrange(x, order).buffer, lowering.Plain(weight).buffer};
  if (op.has_bias) inputs.push_back(in[2].buffer);
  return Lowering::Placed(out, lowering.graph().Emit(op, inputs, {out.count()}), order);
}

absl::StatusOr<Sweeps> PoolSweeps(const v1::Pool& pool, const Value& x) {
  GW_RETURN_IF_ERROR(CheckImage(x));
  GW_ASSIGN_OR_RETURN(const Pair kernel, ReadPair("kernel", pool.kernel(), x, {0, 0}, 1));
  GW_ASSIGN_OR_RETURN(const Sweeps sweeps, MakeSweeps(pool, x, kernel, kernel, pool.ceil()));
  for (const Sweep& s : sweeps) {
    if (std::max(s.padding, s.padding_end) >= s.span() || (s.padding > 0 && s.dilation > s.in)) {
      return Invalid("a window would hold nothing but padding");
    }
  }
  return sweeps;
}

Result Pool(Lowering& lowering, const v1::Node& node, Inputs in) {
  const Value& x = in[0];
  const v1::Pool& pool = node.has_max_pool() ? node.max_pool() : node.average_pool();
  GW_ASSIGN_OR_RETURN(const Sweeps sweeps, PoolSweeps(pool, x));
  GW_ASSIGN_OR_RETURN(const Value out, ImageOf(x, x.shape[1], sweeps));
  const Pooling pooling{x.shape[0], x.shape[1], sweeps[0], sweeps[1]};
  const std::vector<int> order = ChannelsLast(x.rank());
  const int source = lowering.Arrange(x, order).buffer;
  Graph& graph = lowering.graph();
  const int buffer =
      node.has_max_pool()
          ? graph.Emit(MaxPoolOp{pooling}, {source}, {out.count(), 0})
          : graph.Emit(AveragePoolOp{pooling, pool.count_padding()}, {source}, {out.count()});
  return Lowering::Placed(out, buffer, order);
}

Result BatchNorm(Lowering& lowering, const v1::Node& node, Inputs in) {
  const v1::BatchNorm& norm = node.batch_norm();
  GW_RETURN_IF_ERROR(in[0].AxisWithinSample(1).status());
  const int64_t channels = in[0].shape[1];
  int index = 1;
  for (const char* name : {"scale", "bias", "the running mean", "the running variance"}) {
    GW_RETURN_IF_ERROR(CheckVector(name, in[index++], channels));
  }
  GW_ASSIGN_OR_RETURN(const float epsilon, Epsilon(norm.has_epsilon(), norm.epsilon()));
  const float momentum = norm.has_momentum() ? norm.momentum() : kDefaultMomentum;
  if (!(momentum >= 0 && momentum <= 1)) return Invalid("momentum must be from 0 to 1");
  const std::optional<int> mean = lowering.StatisticOf(in[3]),
                           variance = lowering.StatisticOf(in[4]);
  if (mean.has_value() != variance.has_value() || (mean && mean == variance)) {
    return Invalid("its running mean and variance must be two statistics, or both be frozen");
  }
  if (!mean || !variance || !lowering.options().training) {
    return FixedBatchNorm(lowering, in, epsilon);
  }

  const Value x = lowering.Arrange(in[0], ChannelsLast(in[0].rank()));
  const Images images = ImagesOf(x);
  const bool global = x.batched() && lowering.options().global_statistics;
  const BatchNormOp op{images, global ? 1 : images.samples, epsilon, momentum, global};
  Graph& graph = lowering.graph();
  int sums = graph.Emit(ChannelSumsOp{images}, {x.buffer},
                        {Contents(images.samples * 2 * channels, DType::kFloat64)});
  if (global) sums = graph.EmitChannelTotals(op, {sums});
  // A layer that runs twice updates its statistics twice.
  const auto latest = [&](int parameter, const Value& stored) {
    const int updated = graph.contributions[parameter];
    return updated == Graph::kNone ? stored.buffer : updated;
  };
  const int lines = graph.Emit(
      op, {sums, in[1].buffer, in[2].buffer, latest(*mean, in[3]), latest(*variance, in[4])},
      {3 * channels, channels, channels, Contents(2 * channels, DType::kFloat64)});
  graph.contributions[*mean] = lines + 1;
  graph.contributions[*variance] = lines + 2;
  return ApplyLines(graph, x, lines);
}

Result LayerNorm(Lowering& lowering, const v1::Node& node, Inputs in) {
  const v1::LayerNorm& norm = node.layer_norm();
  GW_ASSIGN_OR_RETURN(const int axis, in[0].Axis(norm.axis()));
  if (in[0].batch_axis >= axis) return MixesSamples(in[0]);
  GW_ASSIGN_OR_RETURN(const float epsilon, Epsilon(norm.has_epsilon(), norm.epsilon()));
  Value x = lowering.Plain(in[0]);
  const int64_t rows = x.AroundAxis(axis).outer;
  x.buffer =
      lowering.graph().Emit(NormalizeOp{rows, x.count() / rows, epsilon}, {x.buffer}, {x.count()});
  for (size_t i = 1; i < in.size(); ++i) {
    GW_ASSIGN_OR_RETURN(x,
                        lowering.Combine(i == 1 ? Arithmetic::kMul : Arithmetic::kAdd, x, in[i]));
    if (x.shape != in[0].shape) return Invalid(in[i].Describe(), " is larger than the input");
  }
  return x;
}

Result Dropout(Lowering& lowering, const v1::Node& node, Inputs in) {
  const float ratio = node.dropout().ratio();
  if (!(ratio >= 0 && ratio < 1)) return Invalid("ratio must be from 0 to below 1");
  if (ratio == 0 || !lowering.options().training) return in[0];
  Value x = lowering.Plain(in[0]);
  const DropoutOp op{x.AroundSamples(lowering.options().rows), x.batched(), ratio,
                     Fingerprint(node.output(), node.dropout().seed())};
  x.buffer = lowering.graph().Emit(op, {x.buffer}, {x.count()});
  return x;
}

Result Softmax(Lowering& lowering, const v1::Node& node, Inputs in) {
  GW_ASSIGN_OR_RETURN(const int axis, in[0].AxisWithinSample(node.softmax().axis()));
  Value x = lowering.Plain(in[0]);
  x.buffer = lowering.graph().Emit(SoftmaxOp{x.AroundAxis(axis), node.softmax().log()}, {x.buffer},
                                   {x.count()});
  return x;
}

}  // namespace gradwire::rules
