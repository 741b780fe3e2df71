// The operators that move elements, and those of shape arithmetic.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/report.h"
#include "trainer/onnx/converters.h"
#include "trainer/ops/rules.h"

namespace gradwire::onnx_io {
namespace {

constexpr int64_t kMaxRange = 1 << 20;
constexpr size_t kMaxParts = 1 << 12;

// With the batch axis as a multiple of kBatch.
absl::StatusOr<Ids> SizesOf(const Value& x) {
  Ids sizes = x.shape;
  if (x.batched() && __builtin_mul_overflow(sizes[x.batch_axis], kBatch, &sizes[x.batch_axis])) {
    return Invalid("the batch axis of ", x.Describe(), " is too long");
  }
  return sizes;
}

Name Identity(Translator& t) { return t.In(0); }

Name Constant(Translator& t) {
  if (t.node().attribute_size() != 1) return Invalid("it needs one attribute");
  const onnx::AttributeProto& value = t.node().attribute(0);
  v1::Constant constant;
  if (value.name() == "value") {
    GW_ASSIGN_OR_RETURN(constant, ReadTensor(value.t(), t.folder()));
  } else if (value.name() == "value_float") {
    constant.add_floats(value.f());
  } else if (value.name() == "value_int") {
    constant.add_ids(value.i());
  } else {
    *constant.mutable_floats() = value.floats();
    *constant.mutable_ids() = value.ints();
    constant.add_shape(value.floats_size() + value.ints_size());
  }
  return t.EmitConstant(std::move(constant));
}

Name ConstantOfShape(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Ids sizes, t.Sizes(0));
  if (sizes == Ids{0}) return "";
  if (!t.Attribute("value")) return t.EmitExpand(t.EmitFloat(0), sizes);
  GW_ASSIGN_OR_RETURN(v1::Constant value, ReadTensor(t.Attribute("value")->t(), t.folder()));
  value.clear_shape();
  return t.EmitExpand(t.EmitConstant(std::move(value)), sizes);
}

Name ShapeOf(Translator& t) {
  if (t.Has(0) && t.In(0).empty()) return t.EmitIds({0}, {1});
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  GW_ASSIGN_OR_RETURN(const Ids sizes, SizesOf(x));
  const auto bound = [&](int64_t i) {
    return std::clamp<int64_t>(i < 0 ? i + x.rank() : i, 0, x.rank());
  };
  const int64_t start = bound(t.Int("start", 0));
  const int64_t end = std::max(start, bound(t.Int("end", x.rank())));
  return t.EmitIds({sizes.begin() + start, sizes.begin() + end}, {end - start});
}

Name CastTo(Translator& t, bool ids) {
  if (t.In(0).empty()) return "";
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  if (x.ids == ids) return t.In(0);
  if (ids) {
    const absl::StatusOr<float> number = t.Number(0);
    if (number.ok() && std::abs(*number) < 1e9) return t.EmitIds({int64_t(*number)}, x.shape);
    return Invalid("floats cannot be cast to integers; give ids an integer input of their own");
  }
  v1::Node node;
  node.mutable_to_float();
  return t.Emit(node, {t.In(0)});
}

// `saturate` and `round_mode` are only about 8-bit floats.
Name Cast(Translator& t) {
  using onnx::TensorProto;
  const int64_t to = t.Int("to", 0);
  if (to == TensorProto::BOOL) {
    GW_ASSIGN_OR_RETURN(Ids ids, t.Sizes(0));
    GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
    for (int64_t& id : ids) id = id != 0;
    return t.EmitIds(ids, x.shape);
  }
  if (to != TensorProto::FLOAT && to != TensorProto::INT64 && to != TensorProto::INT32) {
    return UnsupportedType(to);
  }
  return CastTo(t, to != TensorProto::FLOAT);
}

Name CastLike(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value like, t.TypeOf(t.In(1)));
  return CastTo(t, like.ids);
}

Name FloatRange(Translator& t) {
  GW_ASSIGN_OR_RETURN(const float start, t.Number(0));
  GW_ASSIGN_OR_RETURN(const float limit, t.Number(1));
  GW_ASSIGN_OR_RETURN(const float step, t.Number(2));
  const double count = std::max(0.0, std::ceil((double{limit} - start) / step));
  if (step == 0 || !(count <= kMaxRange))
    return Invalid("it needs at most ", kMaxRange, " elements, and a step other than 0");
  Ids counts(count);
  std::iota(counts.begin(), counts.end(), 0);
  GW_ASSIGN_OR_RETURN(const std::string ids, t.EmitIds(counts, {int64_t(count)}));
  if (ids.empty()) return "";
  v1::Node node;
  node.mutable_to_float();
  const Name offsets = t.Emit(node, {ids});
  const Name steps = t.EmitBinary(v1::Binary::MUL, offsets, t.EmitFloat(step));
  return t.EmitBinary(v1::Binary::ADD, steps, t.EmitFloat(start));
}

Name Range(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value first, t.TypeOf(t.In(0)));
  if (!first.ids) return FloatRange(t);
  int64_t bounds[3];
  for (int i = 0; i < 3; ++i) {
    GW_ASSIGN_OR_RETURN(const Ids ids, t.Integers(i));
    if (ids.size() != 1 || ids[0] < -kMaxRange || ids[0] > kMaxRange || (i == 2 && ids[0] == 0)) {
      return Invalid("it needs three integers of at most ", kMaxRange, ", and a step other than 0");
    }
    bounds[i] = ids[0];
  }
  const auto [start, limit, step] = bounds;
  Ids ids;
  for (int64_t i = start; step > 0 ? i < limit : i > limit; i += step) ids.push_back(i);
  return t.EmitIds(ids, {int64_t(ids.size())});
}

// Equal, Mod and Where, as the exporters use them on shapes.
Name Choose(Translator& t) {
  const bool where = t.node().op_type() == "Where", mod = t.node().op_type() == "Mod";
  std::vector<Ids> in;
  Shape shape;
  for (int i = 0; i < (where ? 3 : 2); ++i) {
    GW_ASSIGN_OR_RETURN(const Value value, t.TypeOf(t.In(i)));
    GW_ASSIGN_OR_RETURN(in.emplace_back(), mod ? t.Integers(i) : t.Sizes(i));
    if (value.rank() == 0) continue;
    if (!shape.empty() && shape != value.shape) return Invalid("its inputs differ in shape");
    shape = value.shape;
  }
  Ids out(ElementCount(shape));
  for (size_t i = 0; i < out.size(); ++i) {
    const auto at = [&](int input) { return in[input][i % in[input].size()]; };
    if (mod && at(1) < 1) return Invalid("only a positive divisor is supported");
    out[i] = where ? at(at(0) != 0 ? 1 : 2) : mod ? at(0) % at(1) : at(0) == at(1);
    if (mod && out[i] < 0 && !t.Int("fmod", 0)) out[i] += at(1);
  }
  return t.EmitIds(out, shape);
}

Name Expand(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  GW_ASSIGN_OR_RETURN(Ids sizes, t.Sizes(1));
  // An input that has its batch axis keeps it.
  const int64_t axis = x.batch_axis + int64_t(sizes.size()) - x.rank();
  if (x.batched() && axis >= 0) {
    const int64_t batch = sizes[axis] / x.shape[x.batch_axis];
    if (batch == kBatch || (batch > 0 && batch == t.fixed_batch())) sizes[axis] = 1;
  }
  return t.EmitExpand(t.In(0), sizes);
}

// Fills in a -1, so that there are `count` elements.
absl::Status Complete(Shape& shape, int64_t count) {
  const auto open = std::find(shape.begin(), shape.end(), -1);
  if (open != shape.end()) *open = 1;
  GW_RETURN_IF_ERROR(ValidateShape(shape));
  if (open != shape.end()) *open = std::max<int64_t>(1, count / ElementCount(shape));
  return absl::OkStatus();
}

// The sizes have the file's batch size in them, and the samples' axis has to be worked out.
Name ReshapeFixedBatch(Translator& t, const Value& x, Shape shape) {
  const int64_t batch = t.fixed_batch();
  GW_RETURN_IF_ERROR(ValidateShape({x.count(), batch}));
  GW_RETURN_IF_ERROR(Complete(shape, x.count() * batch));
  for (const bool alone : {true, false}) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (alone ? shape[axis] != batch : shape[axis] % batch != 0) continue;
      Shape one = shape;
      one[axis] /= batch;
      if (rules::Reshaped(x, one, axis, 1).ok()) return t.EmitReshape(t.In(0), one, axis);
    }
  }
  return Invalid(x.Describe(), " cannot take the shape ", FormatShape(shape));
}

Name Reshape(Translator& t) {
  if (t.Has(0) && t.In(0).empty()) return "";
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  GW_ASSIGN_OR_RETURN(const Ids old, SizesOf(x));
  GW_ASSIGN_OR_RETURN(Shape shape, t.Sizes(1));
  int batch_axis = Value::kUnbatched;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 0 && !t.Int("allowzero", 0) && i < old.size()) shape[i] = old[i];
    if (shape[i] < kBatch || shape[i] % kBatch != 0 || !x.batched() || batch_axis >= 0) continue;
    shape[i] /= kBatch;
    batch_axis = i;
  }
  if (x.batched() && batch_axis < 0) {
    if (t.fixed_batch() > 0) return ReshapeFixedBatch(t, x, shape);
    batch_axis = std::find(shape.begin(), shape.end(), -1) - shape.begin();
    if (size_t(batch_axis) == shape.size()) {
      return Invalid("the shape ", FormatShape(shape), " has no room for the batch axis");
    }
  }
  GW_RETURN_IF_ERROR(Complete(shape, x.count()));
  GW_RETURN_IF_ERROR(rules::Reshaped(x, shape, batch_axis, 1).status());
  return t.EmitReshape(t.In(0), shape, batch_axis);
}

Name Flatten(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  const int64_t given = t.Int("axis", 1);
  GW_ASSIGN_OR_RETURN(const int axis, given == x.rank() ? x.rank() : x.Axis(given));
  const int64_t rows = ElementCount({x.shape.begin(), x.shape.begin() + axis});
  return t.EmitReshape(t.In(0), {rows, x.count() / rows},
                       x.batched() ? x.batch_axis >= axis : Value::kUnbatched);
}

Name Squeeze(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  GW_ASSIGN_OR_RETURN(const Ids axes, t.Moved(1, "axes", 13));
  std::vector<bool> dropped(x.rank());
  for (const int64_t given : axes) {
    GW_ASSIGN_OR_RETURN(const int axis, x.AxisWithinSample(given));
    if (x.shape[axis] != 1)
      return Invalid("axis ", axis, " of ", x.Describe(), " is not of size 1");
    dropped[axis] = true;
  }
  Shape shape;
  int batch_axis = Value::kUnbatched;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis == x.batch_axis) batch_axis = shape.size();
    if (axis == x.batch_axis || (axes.empty() ? x.shape[axis] != 1 : !dropped[axis])) {
      shape.push_back(x.shape[axis]);
    }
  }
  return t.EmitReshape(t.In(0), shape, batch_axis);
}

Name Unsqueeze(Translator& t) {
  GW_ASSIGN_OR_RETURN(Value x, t.TypeOf(t.In(0)));
  GW_ASSIGN_OR_RETURN(Ids axes, t.Moved(1, "axes", 13));
  const int64_t rank = x.rank() + axes.size();
  for (int64_t& axis : axes) axis += axis < 0 ? rank : 0;
  std::sort(axes.begin(), axes.end());
  int64_t previous = -1;
  for (const int64_t axis : axes) {
    if (axis <= std::exchange(previous, axis) || axis > x.rank()) {
      return Invalid("its axes repeat, or are out of range");
    }
    x.shape.insert(x.shape.begin() + axis, 1);
    if (x.batch_axis >= axis) ++x.batch_axis;
  }
  return t.EmitReshape(t.In(0), x.shape, x.batch_axis);
}

Name Transpose(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  Ids reversed(x.rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return t.EmitTranspose(t.In(0), t.Attribute("perm") ? t.Ints("perm") : reversed);
}

Name EmitConcat(Translator& t, int64_t axis, std::vector<std::string> inputs) {
  std::erase(inputs, "");
  if (inputs.empty()) return "";
  v1::Node node;
  node.mutable_concat()->set_axis(axis);
  return t.Emit(node, inputs);
}

Name Concat(Translator& t) {
  if (!t.Attribute("axis")) return Invalid("it needs an axis");
  std::vector<std::string> inputs(t.node().input_size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = t.In(i);
  return EmitConcat(t, t.Int("axis", 0), inputs);
}

Name Gather(Translator& t) {
  v1::Node node;
  node.mutable_gather()->set_axis(t.Int("axis", 0));
  return t.Emit(node, {t.In(0), t.In(1)});
}

Name EmitSlice(Translator& t, const std::string& x, int axis, int64_t start, int64_t count,
               int64_t step = 1) {
  if (count <= 0) return "";
  v1::Node node;
  v1::Slice& slice = *node.mutable_slice();
  slice.set_axis(axis);
  slice.set_start(start);
  slice.set_count(count);
  slice.set_step(step);
  return t.Emit(node, {x});
}

Name Slice(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  GW_ASSIGN_OR_RETURN(const Ids starts, t.Moved(1, "starts", 10));
  GW_ASSIGN_OR_RETURN(const Ids ends, t.opset() < 10 ? t.Ints("ends") : t.Sizes(2));
  GW_ASSIGN_OR_RETURN(Ids axes, t.Moved(3, "axes", 10));
  GW_ASSIGN_OR_RETURN(Ids steps, t.Integers(4));
  if (axes.empty())
    std::generate_n(std::back_inserter(axes), starts.size(), [&] { return axes.size(); });
  if (steps.empty()) steps.assign(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() ||
      steps.size() != starts.size() || std::count(steps.begin(), steps.end(), 0) > 0) {
    return Invalid("its starts, ends, axes and steps differ in number, or a step is 0");
  }
  std::string name = t.In(0);
  for (size_t i = 0; i < axes.size() && !name.empty(); ++i) {
    GW_ASSIGN_OR_RETURN(const int axis, x.Axis(axes[i]));
    const int64_t size = x.shape[axis], step = std::clamp(steps[i], -size, size);
    if (axis == x.batch_axis) {
      const int64_t whole = t.fixed_batch() > 0 ? t.fixed_batch() : INT32_MAX;
      if (starts[i] == 0 && steps[i] == 1 && ends[i] / size >= whole) continue;
      return MixesSamples(x);
    }
    if (ends[i] % kBatch == 0) GW_RETURN_IF_ERROR(t.Integers(2).status());
    const auto bound = [&](int64_t at, int64_t low) {
      return std::clamp<int64_t>(at < 0 ? at + size : at, low, step > 0 ? size : size - 1);
    };
    const int64_t start = bound(starts[i], 0), end = bound(ends[i], step > 0 ? 0 : -1);
    const int64_t count = (end - start + step + (step > 0 ? -1 : 1)) / step;
    GW_ASSIGN_OR_RETURN(name, EmitSlice(t, name, axis, start, count, step));
  }
  return name;
}

absl::StatusOr<std::vector<std::string>> EmitParts(Translator& t, const Value& x, int axis,
                                                   const Ids& sizes) {
  std::vector<std::string> names;
  int64_t start = 0;
  for (const int64_t count : sizes) {
    if (count < 0 || count > x.shape[axis] - start) break;
    GW_ASSIGN_OR_RETURN(names.emplace_back(), EmitSlice(t, t.In(0), axis, start, count));
    start += count;
  }
  if (start == x.shape[axis] && names.size() == sizes.size()) return names;
  return Invalid("its sizes do not fit ", x.Describe());
}

// The last may be shorter.
Ids EqualParts(int64_t size, int64_t each) {
  Ids sizes;
  for (; size > 0 && each > 0 && sizes.size() < kMaxParts; size -= each)
    sizes.push_back(std::min(size, each));
  return sizes;
}

Name Split(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  GW_ASSIGN_OR_RETURN(const int axis, x.AxisWithinSample(t.Int("axis", 0)));
  GW_ASSIGN_OR_RETURN(Ids sizes, t.Moved(1, "split", 13));
  const int64_t parts = t.node().output_size(), size = x.shape[axis];
  if (sizes.empty()) sizes = EqualParts(size, (size + parts - 1) / parts);
  if (sizes.size() != size_t(parts) || t.Int("num_outputs", parts) != parts) {
    return Invalid("its sizes do not fit its ", Count(parts, "output"));
  }
  GW_ASSIGN_OR_RETURN(const auto names, EmitParts(t, x, axis, sizes));
  for (int i = 1; i < parts; ++i) t.Bind(i, names[i]);
  return names[0];
}

// With sizes given, `keepdims` has no meaning.
Name SplitToSequence(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  GW_ASSIGN_OR_RETURN(const int axis, x.AxisWithinSample(t.Int("axis", 0)));
  GW_ASSIGN_OR_RETURN(const Value split, t.TypeOf(t.In(1)));
  GW_ASSIGN_OR_RETURN(Ids sizes, t.Integers(1));
  if (split.rank() == 0) sizes = EqualParts(x.shape[axis], sizes[0]);
  GW_ASSIGN_OR_RETURN(t.Sequence(t.node().output(0)), EmitParts(t, x, axis, sizes));
  return "";
}

Name SequenceAt(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Ids at, t.Integers(1));
  if (at.size() != 1) return Invalid("it needs one position");
  const std::vector<std::string>& names = t.Sequence(t.node().input(0));
  const int64_t size = names.size();
  if (at[0] < -size || at[0] >= size) return Invalid("its sequence has no position ", at[0]);
  return names[(at[0] + size) % size];
}

// The importer has refused any mode but "constant".
Name Pad(Translator& t) {
  GW_ASSIGN_OR_RETURN(const Value x, t.TypeOf(t.In(0)));
  GW_ASSIGN_OR_RETURN(const Ids pads, t.Moved(1, "pads", 11));
  GW_ASSIGN_OR_RETURN(const float value, t.Has(2) ? t.Number(2) : t.Float("value", 0));
  GW_ASSIGN_OR_RETURN(Ids axes, t.Integers(3));
  if (axes.empty())
    std::generate_n(std::back_inserter(axes), x.rank(), [&] { return axes.size(); });
  if (pads.size() != 2 * axes.size()) return Invalid("its pads do not fit ", x.Describe());
  std::string name = t.In(0);
  for (size_t i = 0; i < axes.size(); ++i) {
    if (pads[i] == 0 && pads[axes.size() + i] == 0) continue;
    GW_ASSIGN_OR_RETURN(const int axis, x.AxisWithinSample(axes[i]));
    // A negative pad cuts elements off.
    const auto cut = [&](int64_t pad) { return -std::clamp<int64_t>(pad, -x.shape[axis], 0); };
    const int64_t start = cut(pads[i]), kept = x.shape[axis] - start - cut(pads[axes.size() + i]);
    if (kept < x.shape[axis]) {
      GW_ASSIGN_OR_RETURN(name, EmitSlice(t, name, axis, start, kept));
    }
    GW_ASSIGN_OR_RETURN(const Value padded, t.TypeOf(name));
    GW_ASSIGN_OR_RETURN(Ids sizes, SizesOf(padded));
    std::vector<std::string> parts = {"", name, ""};
    for (const int side : {0, 1}) {
      sizes[axis] = pads[side * axes.size() + i];
      if (sizes[axis] <= 0) continue;
      GW_ASSIGN_OR_RETURN(parts[2 * side], t.EmitExpand(t.EmitFloat(value), sizes));
    }
    GW_ASSIGN_OR_RETURN(name, EmitConcat(t, axis, parts));
  }
  return name;
}

constexpr Converter kConverters[] = {
    {"Cast", Cast, 1, "round_mode:s saturate:i to:i"},
    {"CastLike", CastLike, 2, "round_mode:s saturate:i"},
    {"Concat", Concat, INT32_MAX, "axis:i"},
    {"Constant", Constant, 0, "value:t value_float:f value_floats:F value_int:i value_ints:I"},
    {"ConstantOfShape", ConstantOfShape, 1, "value:t"},
    {"Equal", Choose, 2},
    {"Expand", Expand, 2},
    {"Flatten", Flatten, 1, "axis:i"},
    {"Gather", Gather, 2, "axis:i"},
    {"Identity", Identity, 1},
    {"Mod", Choose, 2, "fmod:i"},
    {"Pad", Pad, 4, "mode:s pads:I value:f"},
    {"Range", Range, 3},
    {"Reshape", Reshape, 2, "allowzero:i"},
    {"SequenceAt", SequenceAt, 2},
    {"Shape", ShapeOf, 1, "end:i start:i"},
    {"Slice", Slice, 5, "axes:I ends:I starts:I"},
    {"Split", Split, 2, "axis:i num_outputs:i split:I"},
    {"SplitToSequence", SplitToSequence, 2, "axis:i keepdims:i"},
    {"Squeeze", Squeeze, 2, "axes:I"},
    {"Transpose", Transpose, 1, "perm:I"},
    {"Unsqueeze", Unsqueeze, 2, "axes:I"},
    {"Where", Choose, 3},
};

}  // namespace

absl::Span<const Converter> TensorConverters() { return kConverters; }

}  // namespace gradwire::onnx_io
