#include "tests/conformance/random_program.h"

#include <algorithm>
#include <random>

#include "trainer/ops/lowering.h"

namespace gradwire {
namespace {

// Proposes operators on the latest value, and keeps those that the rules accept.
class Generator {
 public:
  explicit Generator(uint32_t seed) : random_(seed) {}

  v1::Program Run() {
    Shape shape(Pick(0, 3) ? 3 : Pick(1, 2));
    for (int64_t& size : shape) size = Pick(1, 6);
    AddInput("x", shape, false);
    AddInput("ids", {4}, true);
    Arithmetic(v1::Binary::ADD, "x", Parameter(shape));
    for (int layers = Pick(1, 5); layers > 0;) {
      const std::string before = x_;
      Propose();
      if (Type().count() > 600) x_ = before;
      if (x_ != before) --layers, values_.push_back(before);
    }
    return Finish();
  }

 private:
  int64_t Pick(int64_t low, int64_t high) { return low + random_() % (high - low + 1); }
  float Uniform() { return Pick(-1000, 1000) / 1000.0f + 1e-4f; }
  Value Type() const { return *lowering_.Find(x_); }
  int64_t AnyAxis() { return Pick(-Type().rank(), Type().rank() - 1); }
  std::string NewName() { return absl::StrCat("v", names_++); }

  void AddInput(const std::string& name, const Shape& shape, bool ids) {
    v1::Input& input = *program_.add_inputs();
    input.set_name(name);
    input.mutable_shape()->Add(shape.begin(), shape.end());
    input.set_ids(ids);
    GW_CHECK(lowering_.Add(input).ok());
  }

  std::string Parameter(const Shape& shape, float scale = 1, float shift = 0,
                        v1::Parameter::Role role = v1::Parameter::TRAINED) {
    v1::Parameter& parameter = *program_.add_parameters();
    parameter.set_name(NewName());
    parameter.set_role(role);
    parameter.mutable_shape()->Add(shape.begin(), shape.end());
    for (int64_t i = ElementCount(shape); i > 0; --i) {
      parameter.mutable_values()->add_data(scale * Uniform() + shift);
    }
    GW_CHECK(lowering_.Add(parameter).ok());
    return parameter.name();
  }

  std::string Ids(const Shape& shape, int64_t low, int64_t high) {
    v1::Constant& constant = *program_.add_constants();
    constant.set_name(NewName());
    constant.mutable_shape()->Add(shape.begin(), shape.end());
    for (int64_t i = ElementCount(shape); i > 0; --i) constant.add_ids(Pick(low, high));
    GW_CHECK(lowering_.Add(constant).ok());
    return constant.name();
  }

  // The result becomes the latest value, if the node is valid.
  std::string Try(v1::Node node, const std::vector<std::string>& inputs) {
    node.mutable_inputs()->Assign(inputs.begin(), inputs.end());
    node.set_output(NewName());
    if (lowering_.Add(node).ok()) x_ = (*program_.add_nodes() = node).output();
    return x_;
  }

  std::string Arithmetic(v1::Binary::Function function, const std::string& a,
                         const std::string& b) {
    v1::Node node;
    node.mutable_binary()->set_function(function);
    return Try(node, {a, b});
  }

  std::string Unary(int function, float alpha = 0, float beta = 0) {
    v1::Node node;
    node.mutable_unary()->set_function(v1::Unary::Function(function));
    node.mutable_unary()->set_alpha(alpha);
    node.mutable_unary()->set_beta(beta);
    return Try(node, {x_});
  }

  // From 0.5 to 2.5, for the functions that need it.
  std::string Positive() {
    Unary(v1::Unary::SIGMOID);
    return Arithmetic(v1::Binary::ADD, x_, Parameter({}, 0.4, 1));
  }

  // One that broadcasts to the latest value.
  Shape SmallerShape() {
    Shape shape = Type().shape;
    for (int64_t& size : shape) size = Pick(0, 1) ? size : 1;
    shape[Type().batch_axis] = 1;
    return {shape.begin() + Pick(0, shape.size()), shape.end()};
  }

  template <typename Window>
  Shape RandomWindow(Window& window) {
    Shape kernel;
    for (int axis = 2; axis < Type().rank(); ++axis) {
      kernel.push_back(Pick(1, 3));
      window.add_stride(Pick(1, 3));
      window.add_dilation(Pick(0, 2) ? 1 : 2);
      window.add_padding(Pick(0, 2));
      window.add_padding_end(Pick(0, 2));
    }
    return kernel;
  }

  void Conv(v1::Node& node) {
    if (Type().rank() < 3 || Type().rank() > 4) return;
    const int64_t channels = Type().shape[1], wanted = Pick(1, channels);
    const int64_t groups = channels % wanted == 0 ? wanted : 1;
    Shape weight = RandomWindow(*node.mutable_conv());
    weight.insert(weight.begin(), {groups * (Pick(0, 4) ? Pick(1, 3) : 17), channels / groups});
    node.mutable_conv()->set_groups(groups);
    std::vector<std::string> inputs = {x_, Parameter(weight, 0.4)};
    if (Pick(0, 1)) inputs.push_back(Parameter({weight[0]}));
    Try(node, inputs);
  }

  void Pool(v1::Node& node) {
    v1::Pool& pool = Pick(0, 1) ? *node.mutable_max_pool() : *node.mutable_average_pool();
    for (const int64_t size : RandomWindow(pool)) pool.add_kernel(size);
    pool.set_ceil(Pick(0, 1));
    pool.set_count_padding(Pick(0, 1));
    Try(node, {x_});
  }

  void BatchNorm(v1::Node& node) {
    const Shape channels = {Type().shape[std::min(1, Type().rank() - 1)]};
    const auto role = Pick(0, 3) ? v1::Parameter::STATISTIC : v1::Parameter::FROZEN;
    node.mutable_batch_norm()->set_epsilon(0.1f);
    std::vector<std::string> inputs = {x_, Parameter(channels), Parameter(channels),
                                       Parameter(channels, 1, 0, role),
                                       Parameter(channels, 0.5, 1, role)};
    inputs[0] = Try(node, inputs);
    if (Pick(0, 3) == 0) Try(node, inputs);
  }

  void MatMul(v1::Node& node) {
    node.mutable_mat_mul();
    const Shape shape = Type().shape;
    const int64_t rows = shape[std::max(0, Type().rank() - 2)];
    if (const int form = Pick(0, 4); form == 0) {
      Try(node, {Parameter({Pick(1, 3), rows}), x_});
    } else if (form == 1 && shape.size() > 2) {
      const std::string left = Unary(v1::Unary::TANH);
      v1::Node swap;
      for (const int axis : RowMajor(shape.size())) swap.mutable_transpose()->add_order(axis);
      swap.mutable_transpose()->mutable_order()->SwapElements(shape.size() - 1, shape.size() - 2);
      Try(node, {left, Try(swap, {left})});
    } else {
      Shape weight = {1, shape.back(), Pick(1, 4)};
      Try(node, {x_, Parameter(form == 2 ? Shape{shape.back()}
                                         : Shape(weight.begin() + (form == 3), weight.end()))});
    }
  }

  // An embedding of some arithmetic on the ids, whose sum scales each sample.
  void Embed(v1::Node& node) {
    const std::string before = x_;
    const Value type = Type();
    if (type.batch_stride != 1 || type.shape[type.batch_axis] != 1) return;
    v1::Node slice, concat, reduce, reshape;
    slice.mutable_slice()->set_axis(1);
    slice.mutable_slice()->set_count(Pick(1, 4));
    concat.mutable_concat()->set_axis(1);
    Try(concat, {Try(slice, {"ids"}), "ids"});
    Arithmetic(v1::Binary::Function(Pick(1, 4)), x_, Ids({}, 1, 2));
    reduce.mutable_reduce()->set_mean(true);
    reduce.mutable_reduce()->add_axes(1);
    if (Pick(0, 2)) {
      node.mutable_gather();
      Try(node, {Parameter({9, 2}), x_});
      reduce.mutable_reduce()->add_axes(2);
    } else {
      node.mutable_to_float();
      Try(node, {x_});
    }
    Try(reduce, {x_});
    for (int axis = 0; axis < type.rank(); ++axis) {
      reshape.mutable_reshape()->add_shape(axis == type.batch_axis ? -1 : 1);
    }
    Arithmetic(v1::Binary::ADD, before, Try(reshape, {x_}));
  }

  void Reshape(v1::Node& node) {
    Shape shape = Type().shape;
    shape[Type().batch_axis] = -1;
    const size_t axis = Pick(0, shape.size() - 1);
    if (axis + 1 < shape.size() && Pick(0, 1)) {
      shape[axis + 1] = std::max<int64_t>(-1, shape[axis] * shape[axis + 1]);
      shape.erase(shape.begin() + axis);
    } else if (shape.size() < 5) {
      const int64_t factor = shape[axis] % 2 == 0 ? 2 : 1;
      shape[axis] /= factor;
      shape.insert(shape.begin() + axis, factor);
    }
    node.mutable_reshape()->mutable_shape()->Add(shape.begin(), shape.end());
    Try(node, {x_});
  }

  void Propose() {
    v1::Node node;
    const Value x = Type();
    const std::string before = x_,
                      earlier = values_.empty() ? x_ : values_[Pick(0, values_.size() - 1)];
    const int64_t axis = AnyAxis(), size = x.shape[*x.Axis(axis)];
    switch (Pick(0, 21)) {
      case 0:
      case 1:
        return Conv(node);
      case 2:
      case 3:
        return Pool(node);
      case 4:
        return BatchNorm(node);
      case 5:
        return MatMul(node);
      case 6:
        return Embed(node);
      case 7:
        return Reshape(node);
      case 8:
      case 9: {
        const int function = Pick(1, v1::Unary::Function_MAX);
        if (function >= v1::Unary::EXP && function <= v1::Unary::POW &&
            function != v1::Unary::ABS) {
          Positive();
        }
        Unary(function, function == v1::Unary::CLIP ? -0.6 : Pick(1, 5) / 2.0, 0.7);
        return;
      }
      case 10: {
        const auto function = v1::Binary::Function(Pick(1, 4));
        const std::string other = Pick(0, 1) ? earlier : Parameter(SmallerShape(), 0.5, 1);
        if (function == v1::Binary::DIV && (other == earlier || Pick(0, 1))) {
          Arithmetic(function, other, Positive());
        } else {
          Arithmetic(function, before, other);
        }
        return;
      }
      case 11:
        node.mutable_linear();
        Try(node, {x_, Parameter({7, x.shape.back()}, 0.5), Parameter({7})});
        return;
      case 12:
        node.mutable_layer_norm()->set_axis(axis);
        node.mutable_layer_norm()->set_epsilon(0.1f);
        Try(node, {x_, Parameter({x.shape.back()}), Parameter({x.shape.back()})});
        return;
      case 13:
        node.mutable_concat()->set_axis(axis);
        Try(node, {x_, earlier, x_});
        return;
      case 14:
        node.mutable_gather()->set_axis(axis);
        Try(node, {x_, Ids(Shape(Pick(0, x.rank() < 4 ? 2 : 1), 2), -size, size - 1)});
        return;
      case 15:
        node.mutable_dropout()->set_ratio(0.3f);
        break;
      case 16:
        node.mutable_softmax()->set_axis(axis);
        node.mutable_softmax()->set_log(Pick(0, 1));
        break;
      case 17:
        for (int i = Pick(1, 2); i > 0; --i) node.mutable_reduce()->add_axes(AnyAxis());
        node.mutable_reduce()->set_keep_axes(Pick(0, 1));
        node.mutable_reduce()->set_mean(Pick(0, 1));
        if (node.reduce().axes_size() == 2 &&
            (node.reduce().axes(0) - node.reduce().axes(1)) % x.rank() == 0)
          return;
        break;
      case 18:
        node.mutable_slice()->set_axis(axis);
        node.mutable_slice()->set_start(Pick(0, size - 1));
        node.mutable_slice()->set_count(Pick(1, size));
        node.mutable_slice()->set_step(Pick(-2, 2));
        break;
      case 19:
        for (const int64_t old : x.shape)
          node.mutable_expand()->add_shape(old == 1 ? Pick(1, 3) : 1);
        node.mutable_expand()->set_shape(x.batch_axis, Pick(0, 1) ? -1 : 1);
        break;
      default: {
        std::vector<int> order = RowMajor(x.rank());
        for (int i = 1; i < x.rank(); ++i) std::swap(order[i], order[Pick(0, i)]);
        node.mutable_transpose()->mutable_order()->Add(order.begin(), order.end());
      }
    }
    Try(node, {x_});
  }

  // Brings the samples to the front.
  v1::Program Finish() {
    const Around samples = Type().AroundSamples(1);
    v1::Node reshape, transpose, flatten;
    for (const int64_t size : {samples.outer, int64_t{-1}, samples.inner}) {
      reshape.mutable_reshape()->add_shape(size);
    }
    for (const int axis : {1, 0, 2}) transpose.mutable_transpose()->add_order(axis);
    flatten.mutable_flatten();
    program_.set_output(Try(flatten, {Try(transpose, {Try(reshape, {x_})})}));
    return program_;
  }

  std::mt19937 random_;
  v1::Program program_;
  Lowering lowering_;
  int names_ = 0;
  // The latest value, and those before it.
  std::string x_;
  std::vector<std::string> values_;
};

}  // namespace

v1::Program RandomProgram(uint32_t seed) { return Generator(seed).Run(); }

}  // namespace gradwire
