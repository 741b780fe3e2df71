// The operators that compute.

#include <algorithm>
#include <cmath>

#include "common/base/report.h"
#include "trainer/onnx/converters.h"

namespace gradwire::onnx_io {
namespace {

// A trailing one may be left out by an empty name.
std::vector<std::string> AllInputs(const Translator& t) {
  std::vector<std::string> inputs;
  for (int i = 0; i < t.node().input_size(); ++i) {
    if (t.Has(i) || i + 1 < t.node().input_size()) inputs.push_back(t.In(i));
  }
  return inputs;
}

Name EmitUnary(Translator& t, v1::Unary::Function function, float alpha, float beta = 0,
               int input = 0) {
  v1::Node node;
  node.mutable_unary()->set_function(function);
  node.mutable_unary()->set_alpha(alpha);
  node.mutable_unary()->set_beta(beta);
  return t.Emit(node, {t.In(input)});
}

Name Unary(Translator& t) {
  const UnaryName& name = *std::find_if(std::begin(kUnaryNames), std::end(kUnaryNames),
                                        [&](auto& n) { return n.op_type == t.node().op_type(); });
  return EmitUnary(t, name.function, t.Float("alpha", name.alpha), t.Float("beta", name.beta));
}

Name Gelu(Translator& t) {
  const std::string form = t.Text("approximate", "none");
  if (form != "none" && form != "tanh") return Invalid("approximate=", Printable(form));
  return EmitUnary(t, form == "tanh" ? v1::Unary::GELU_TANH : v1::Unary::GELU, 0);
}

Name Pow(Translator& t) {
  GW_ASSIGN_OR_RETURN(const float exponent, t.Number(1));
  return EmitUnary(t, v1::Unary::POW, exponent);
}

Name Reciprocal(Translator& t) { return EmitUnary(t, v1::Unary::POW, -1); }

Name Clip(Translator& t) {
  GW_ASSIGN_OR_RETURN(const float low, t.Has(1) ? t.Number(1) : t.Float("min", -INFINITY));
  GW_ASSIGN_OR_RETURN(const float high, t.Has(2) ? t.Number(2) : t.Float("max", INFINITY));
  return EmitUnary(t, v1::Unary::CLIP, low, high);
}

// Max and Min, with a constant as either input.
Name Bound(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value second, t.TypeOf(t.In(1)));
  const int constant = second.batched() || second.count() > 1 ? 0 : 1;
  GW_ASSIGN_OR_RETURN(const float bound, t.Number(constant));
  const bool lower = t.node().op_type() == "Max";
  return EmitUnary(t, v1::Unary::CLIP, lower ? bound : -INFINITY, lower ? INFINITY : bound,
                   1 - constant);
}

Name HardSwish(Translator& t) {
  return t.EmitBinary(v1::Binary::MUL, t.In(0),
                      EmitUnary(t, v1::Unary::HARD_SIGMOID, 1 / 6.f, 0.5));
}

Name Neg(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  return t.EmitBinary(v1::Binary::MUL, t.In(0), x.ids ? t.EmitIds({-1}, {}) : t.EmitFloat(-1));
}

Name Binary(Translator& t) {
  const auto name = std::find(std::begin(kBinaryNames), std::end(kBinaryNames), t.node().op_type());
  return t.EmitBinary(v1::Binary::Function(name - kBinaryNames), t.In(0), t.In(1));
}

Name MatMul(Translator& t) {
  v1::Node node;
  node.mutable_mat_mul();
  return t.Emit(node, {t.In(0), t.In(1)});
}

Name Gemm(Translator& t) {
  const auto operand = [&](int input, bool transposed) {
    return t.EmitTranspose(t.In(input), transposed ? Ids{1, 0} : Ids{0, 1});
  };
  const auto scaled = [&](const Name& x, float factor) {
    return factor == 1 ? x : t.EmitBinary(v1::Binary::MUL, x, t.EmitFloat(factor));
  };
  GW_ASSIGN_OR_RETURN(const Value a, t.TypeOf(t.In(0)));
  GW_ASSIGN_OR_RETURN(const Value b, t.TypeOf(t.In(1)));
  if (a.rank() != 2 || b.rank() != 2) return Invalid("it needs two matrices");
  const float alpha = t.Float("alpha", 1), beta = t.Float("beta", 1);
  const bool transpose_a = t.Int("transA", 0), transpose_b = t.Int("transB", 0);
  GW_ASSIGN_OR_RETURN(const Value c, t.Has(2) ? t.TypeOf(t.In(2)) : Value{{b.shape[0]}});
  v1::Node node;
  if (!transpose_a && transpose_b && alpha == 1 && beta == 1 && !b.batched() && !c.batched() &&
      c.shape == Shape{b.shape[0]}) {
    node.mutable_linear();
    return t.Emit(node, AllInputs(t));
  }
  node.mutable_mat_mul();
  GW_ASSIGN_OR_RETURN(const std::string left, operand(0, transpose_a));
  GW_ASSIGN_OR_RETURN(const std::string right, operand(1, transpose_b));
  Name product = scaled(t.Emit(node, {left, right}), alpha);
  if (!t.Has(2)) return product;
  return t.EmitBinary(v1::Binary::ADD, product, scaled(t.In(2), beta));
}

// Sets the stride, dilation and padding of a Conv or a Pool.
template <typename Window>
absl::Status ReadWindow(Translator& t, const Value& x, const Ids& kernel, Window& window) {
  const size_t axes = std::max(0, x.rank() - 2);
  if (axes != 1 && axes != 2) {
    return Invalid("only 1 or 2 spatial axes are supported, and its input is ", x.Describe());
  }
  const auto read = [&](const char* name, size_t count, int64_t fallback) {
    return t.Attribute(name) ? t.Ints(name) : Ids(count, fallback);
  };
  const Ids strides = read("strides", axes, 1), dilations = read("dilations", axes, 1);
  Ids pads = read("pads", 2 * axes, 0);
  if (kernel.size() != axes || strides.size() != axes || dilations.size() != axes ||
      pads.size() != 2 * axes) {
    return Invalid("its kernel, strides, dilations or pads do not fit input ", x.Describe());
  }
  const std::string automatic = t.Text("auto_pad", "NOTSET");
  const bool same = automatic == "SAME_UPPER" || automatic == "SAME_LOWER";
  if (!same && automatic != "NOTSET" && automatic != "VALID") {
    return Invalid("auto_pad=", Printable(automatic), " is unknown");
  }
  if (automatic != "NOTSET" && pads != Ids(2 * axes, 0)) return Invalid("it has pads and auto_pad");
  for (size_t i = 0; i < axes; ++i) {
    const auto [least, most] = std::minmax({kernel[i], strides[i], dilations[i]});
    if (least < 1 || most > 1 << 20) return Invalid("a kernel, stride or dilation is out of range");
    if (same) {
      const int64_t in = x.shape[2 + i], last = (in - 1) / strides[i] * strides[i];
      const int64_t total = std::max<int64_t>(0, last + (kernel[i] - 1) * dilations[i] + 1 - in);
      pads[i] = automatic == "SAME_UPPER" ? total / 2 : total - total / 2;
      pads[axes + i] = total - pads[i];
    }
    window.add_stride(strides[i]);
    window.add_dilation(dilations[i]);
    window.add_padding(pads[i]);
    window.add_padding_end(pads[axes + i]);
  }
  return absl::OkStatus();
}

Name Conv(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  GW_ASSIGN_OR_RETURN(const Value weight, t.TypeOf(t.In(1)));
  const Ids kernel(weight.shape.begin() + std::min(2, weight.rank()), weight.shape.end());
  if (t.Attribute("kernel_shape") && t.Ints("kernel_shape") != kernel) {
    return Invalid("kernel_shape does not fit weight ", weight.Describe());
  }
  if (t.Int("group", 1) < 1) return Invalid("group must be at least 1");
  v1::Node node;
  node.mutable_conv()->set_groups(t.Int("group", 1));
  GW_RETURN_IF_ERROR(ReadWindow(t, x, kernel, *node.mutable_conv()));
  return t.Emit(node, AllInputs(t));
}

// `storage_order` is only about the indices, which nothing may read.
Name Pool(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  v1::Node node;
  v1::Pool& pool =
      t.node().op_type() == "MaxPool" ? *node.mutable_max_pool() : *node.mutable_average_pool();
  const Ids kernel = t.Ints("kernel_shape");
  pool.mutable_kernel()->Add(kernel.begin(), kernel.end());
  pool.set_ceil(t.Int("ceil_mode", 0) && t.Text("auto_pad", "NOTSET") == "NOTSET");
  pool.set_count_padding(t.Int("count_include_pad", 0));
  GW_RETURN_IF_ERROR(ReadWindow(t, x, kernel, pool));
  return t.Emit(node, {t.In(0)});
}

Name Reduce(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  const bool sum = t.node().op_type() == "ReduceSum";
  const bool pool = t.node().op_type() == "GlobalAveragePool";
  GW_ASSIGN_OR_RETURN(Ids axes, t.Moved(1, "axes", sum ? 13 : 18));
  if (axes.empty() && !t.Int("noop_with_empty_axes", 0)) {
    for (int axis = pool ? 2 : 0; axis < x.rank(); ++axis) axes.push_back(axis);
  }
  if (axes.empty()) return t.In(0);
  v1::Node node;
  node.mutable_reduce()->mutable_axes()->Add(axes.begin(), axes.end());
  node.mutable_reduce()->set_keep_axes(t.Int("keepdims", 1));
  node.mutable_reduce()->set_mean(!sum);
  return t.Emit(node, {t.In(0)});
}

// The running statistics' roles say whether it trains.
Name BatchNorm(Translator& t) {
  if (t.Int("spatial", 1) != 1) return Invalid("spatial=0 is not supported");
  v1::Node node;
  node.mutable_batch_norm()->set_epsilon(t.Float("epsilon", 1e-5f));
  node.mutable_batch_norm()->set_momentum(1 - t.Float("momentum", 0.9f));
  return t.Emit(node, AllInputs(t));
}

Name LayerNorm(Translator& t) {
  if (t.Int("stash_type", 1) != onnx::TensorProto::FLOAT) {
    return Invalid("stash_type=", t.Int("stash_type", 1), " is not supported");
  }
  v1::Node node;
  node.mutable_layer_norm()->set_axis(t.Int("axis", -1));
  node.mutable_layer_norm()->set_epsilon(t.Float("epsilon", 1e-5f));
  return t.Emit(node, AllInputs(t));
}

Name Dropout(Translator& t) {
  GW_ASSIGN_OR_RETURN(const float ratio, t.Has(1) ? t.Number(1) : t.Float("ratio", 0.5f));
  GW_ASSIGN_OR_RETURN(const float training, t.Has(2) ? t.Number(2) : t.opset() < 12);
  if (training == 0) return t.In(0);
  v1::Node node;
  node.mutable_dropout()->set_ratio(ratio);
  node.mutable_dropout()->set_seed(t.Int("seed", 0));
  return t.Emit(node, {t.In(0)});
}

Name Softmax(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  GW_ASSIGN_OR_RETURN(const int axis, x.Axis(t.Int("axis", t.opset() < 13 ? 1 : -1)));
  v1::Node node;
  node.mutable_softmax()->set_axis(axis);
  node.mutable_softmax()->set_log(t.node().op_type() == "LogSoftmax");
  if (t.opset() >= 13 || axis == x.rank() - 1) return t.Emit(node, {t.In(0)});
  // It used to be over all the axes from `axis` on.
  if (x.batch_axis >= axis) return MixesSamples(x);
  Shape joined(x.shape.begin(), x.shape.begin() + axis);
  joined.push_back(x.count() / ElementCount(joined));
  GW_ASSIGN_OR_RETURN(const std::string flat, t.EmitReshape(t.In(0), joined, x.batch_axis));
  return t.EmitReshape(t.Emit(node, {flat}), x.shape, x.batch_axis);
}

constexpr Converter kConverters[] = {
    {"Abs", Unary, 1},
    {"Add", Binary, 2},
    {"AveragePool", Pool, 1,
     "auto_pad:s ceil_mode:i count_include_pad:i dilations:I kernel_shape:I pads:I strides:I"},
    {"BatchNormalization", BatchNorm, 5, "epsilon:f momentum:f spatial:i training_mode:i"},
    {"Clip", Clip, 3, "max:f min:f"},
    {"Conv", Conv, 3, "auto_pad:s dilations:I group:i kernel_shape:I pads:I strides:I"},
    {"Div", Binary, 2},
    {"Dropout", Dropout, 3, "ratio:f seed:i"},
    {"Elu", Unary, 1, "alpha:f"},
    {"Erf", Unary, 1},
    {"Exp", Unary, 1},
    {"Gelu", Gelu, 1, "approximate:s"},
    {"Gemm", Gemm, 3, "alpha:f beta:f transA:i transB:i"},
    {"GlobalAveragePool", Reduce, 1},
    {"HardSigmoid", Unary, 1, "alpha:f beta:f"},
    {"HardSwish", HardSwish, 1},
    {"LayerNormalization", LayerNorm, 3, "axis:i epsilon:f stash_type:i"},
    {"LeakyRelu", Unary, 1, "alpha:f"},
    {"Log", Unary, 1},
    {"LogSoftmax", Softmax, 1, "axis:i"},
    {"MatMul", MatMul, 2},
    {"Max", Bound, 2},
    {"MaxPool", Pool, 1,
     "auto_pad:s ceil_mode:i dilations:I kernel_shape:I pads:I storage_order:i strides:I"},
    {"Min", Bound, 2},
    {"Mul", Binary, 2},
    {"Neg", Neg, 1},
    {"Pow", Pow, 2},
    {"Reciprocal", Reciprocal, 1},
    {"ReduceMean", Reduce, 2, "axes:I keepdims:i noop_with_empty_axes:i"},
    {"ReduceSum", Reduce, 2, "axes:I keepdims:i noop_with_empty_axes:i"},
    {"Relu", Unary, 1},
    {"Sigmoid", Unary, 1},
    {"Softmax", Softmax, 1, "axis:i"},
    {"Softplus", Unary, 1},
    {"Sqrt", Unary, 1},
    {"Sub", Binary, 2},
    {"Tanh", Unary, 1},
};

}  // namespace

absl::Span<const Converter> LayerConverters() { return kConverters; }

}  // namespace gradwire::onnx_io
