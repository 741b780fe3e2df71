#include "trainer/models/builder.h"

#include <cmath>

#include "trainer/ops/compile.h"

namespace gradwire {
namespace {

int64_t ChannelsOf(const ProgramBuilder::Value& x) { return x.shape.empty() ? 1 : x.shape[0]; }

v1::Node UnaryNode(v1::Unary::Function function) {
  v1::Node node;
  node.mutable_unary()->set_function(function);
  return node;
}

v1::Node BinaryNode(v1::Binary::Function function) {
  v1::Node node;
  node.mutable_binary()->set_function(function);
  return node;
}

}  // namespace

ProgramBuilder::ProgramBuilder(const std::string& name) : lowering_(std::make_unique<Lowering>()) {
  program_.set_name(name);
}

ProgramBuilder::~ProgramBuilder() = default;

auto ProgramBuilder::Input(const v1::Input& input) -> Value {
  status_.Update(Annotate(lowering_->Add(input), "input '" + input.name() + "'"));
  *program_.add_inputs() = input;
  return {input.name(), {input.shape().begin(), input.shape().end()}};
}

auto ProgramBuilder::Input(const std::string& name, const Shape& shape) -> Value {
  v1::Input input;
  input.set_name(name);
  input.mutable_shape()->Add(shape.begin(), shape.end());
  return Input(input);
}

auto ProgramBuilder::AddParameter(v1::Parameter parameter, const std::string& name,
                                  const Shape& shape) -> Weight {
  parameter.set_name(name);
  parameter.mutable_shape()->Add(shape.begin(), shape.end());
  status_.Update(Annotate(lowering_->Add(parameter), "parameter '" + name + "'"));
  *program_.add_parameters() = std::move(parameter);
  return {name, shape};
}

auto ProgramBuilder::Parameter(const std::string& name, const Shape& shape, float bound) -> Weight {
  v1::Parameter parameter;
  parameter.set_uniform(bound);
  return AddParameter(parameter, name, shape);
}

std::vector<std::string> ProgramBuilder::LayerInputs(const std::string& name, const Value& x,
                                                     const Shape& shape, bool bias) {
  double fan_in = 1;
  for (size_t i = 1; i < shape.size(); ++i) fan_in *= shape[i];
  const float bound = 1 / std::sqrt(fan_in);
  std::vector<std::string> inputs = {x.name, Parameter(name + ".weight", shape, bound).name};
  if (bias) inputs.push_back(Parameter(name + ".bias", {shape[0]}, bound).name);
  return inputs;
}

auto ProgramBuilder::AddNode(const std::string& label, v1::Node node,
                             const std::vector<std::string>& inputs) -> Value {
  if (!status_.ok()) return {};
  node.set_output(absl::StrCat(label, ":", program_.nodes_size()));
  node.mutable_inputs()->Assign(inputs.begin(), inputs.end());
  status_ = Annotate(lowering_->Add(node), "layer '" + label + "'");
  if (!status_.ok()) return {};
  *program_.add_nodes() = node;
  const gradwire::Value output = *lowering_->Find(node.output());
  return {node.output(), {output.shape.begin() + (output.batch_axis == 0), output.shape.end()}};
}

auto ProgramBuilder::Apply(v1::Node node, const std::vector<std::string>& inputs) -> Value {
  const auto* op = v1::Node::descriptor()->FindFieldByNumber(node.op_case());
  return AddNode(op == nullptr ? "node" : op->name(), std::move(node), inputs);
}

auto ProgramBuilder::Linear(const std::string& name, const Value& x, int64_t features) -> Value {
  v1::Node node;
  node.mutable_linear();
  const int64_t in = x.shape.empty() ? 1 : x.shape.back();
  return AddNode(name, node, LayerInputs(name, x, {features, in}, true));
}

auto ProgramBuilder::Linear(const Value& x, const Weight& weight, const std::optional<Weight>& bias)
    -> Value {
  v1::Node node;
  node.mutable_linear();
  return Apply(
      node, bias ? std::vector{x.name, weight.name, bias->name} : std::vector{x.name, weight.name});
}

auto ProgramBuilder::Conv(const std::string& name, const Value& x, const ConvOptions& options)
    -> Value {
  v1::Node node;
  node.mutable_conv()->add_stride(options.stride);
  node.mutable_conv()->add_padding(options.padding);
  node.mutable_conv()->add_dilation(options.dilation);
  node.mutable_conv()->set_groups(options.groups);
  Shape shape = {options.channels, ChannelsOf(x) / std::max<int64_t>(1, options.groups)};
  shape.resize(x.shape.size() == 2 ? 3 : 4, options.kernel);
  return AddNode(name, node, LayerInputs(name, x, shape, options.bias));
}

auto ProgramBuilder::BatchNorm(const std::string& name, const Value& x, float scale) -> Value {
  const auto vector = [&](const char* suffix, float value, v1::Parameter::Role role) {
    v1::Parameter parameter;
    parameter.set_constant(value);
    parameter.set_role(role);
    return AddParameter(parameter, name + suffix, {ChannelsOf(x)}).name;
  };
  v1::Node node;
  node.mutable_batch_norm();
  return AddNode(name, node,
                 {x.name, vector(".weight", scale, v1::Parameter::TRAINED),
                  vector(".bias", 0, v1::Parameter::TRAINED),
                  vector(".running_mean", 0, v1::Parameter::STATISTIC),
                  vector(".running_var", 1, v1::Parameter::STATISTIC)});
}

auto ProgramBuilder::Embedding(const std::string& name, const Value& ids, int64_t rows,
                               int64_t features) -> Value {
  v1::Node node;
  node.mutable_gather();
  return AddNode(name, node,
                 {Parameter(name + ".weight", {rows, features}, std::sqrt(3.0f)).name, ids.name});
}

auto ProgramBuilder::Table(const v1::Table& table) -> Weight {
  status_.Update(Annotate(lowering_->Add(table), "table '" + table.name() + "'"));
  *program_.add_tables() = table;
  return {table.name(), {table.width()}};
}

auto ProgramBuilder::Table(const std::string& name, int64_t width, float bound) -> Weight {
  v1::Table table;
  table.set_name(name);
  table.set_width(width);
  table.set_uniform(bound);
  return Table(table);
}

auto ProgramBuilder::List(const std::string& name) -> Value {
  v1::Input input;
  input.set_name(name);
  input.set_ids(true);
  input.set_list(true);
  return Input(input);
}

auto ProgramBuilder::Lookup(const Weight& table, const Value& ids, v1::Lookup::Pooling pooling)
    -> Value {
  v1::Node node;
  node.mutable_lookup()->set_table(table.name);
  node.mutable_lookup()->set_pooling(pooling);
  return Apply(node, {ids.name});
}

auto ProgramBuilder::Concat(const std::vector<Value>& values) -> Value {
  v1::Node node;
  node.mutable_concat()->set_axis(1);
  std::vector<std::string> names;
  names.reserve(values.size());
  for (const Value& value : values) names.push_back(value.name);
  return Apply(node, names);
}

auto ProgramBuilder::Scalar(float number) -> Value {
  v1::Constant& constant = *program_.add_constants();
  constant.set_name(absl::StrCat("scalar:", program_.constants_size()));
  constant.add_floats(number);
  status_.Update(lowering_->Add(constant));
  return {constant.name()};
}

auto ProgramBuilder::Relu(const Value& x) -> Value {
  return Apply(UnaryNode(v1::Unary::RELU), {x.name});
}

auto ProgramBuilder::Sigmoid(const Value& x) -> Value {
  return Apply(UnaryNode(v1::Unary::SIGMOID), {x.name});
}

auto ProgramBuilder::Dropout(const Value& x, float ratio) -> Value {
  v1::Node node;
  node.mutable_dropout()->set_ratio(ratio);
  return Apply(node, {x.name});
}

auto ProgramBuilder::Add(const Value& a, const Value& b) -> Value {
  return Apply(BinaryNode(v1::Binary::ADD), {a.name, b.name});
}

auto ProgramBuilder::Mul(const Value& a, const Value& b) -> Value {
  return Apply(BinaryNode(v1::Binary::MUL), {a.name, b.name});
}

auto ProgramBuilder::MaxPool(const Value& x, const PoolOptions& options) -> Value {
  v1::Node node;
  node.mutable_max_pool()->add_kernel(options.kernel);
  node.mutable_max_pool()->add_stride(options.stride.value_or(options.kernel));
  node.mutable_max_pool()->add_padding(options.padding);
  return Apply(node, {x.name});
}

auto ProgramBuilder::GlobalAveragePool(const Value& x) -> Value {
  v1::Node node;
  node.mutable_reduce()->set_mean(true);
  for (size_t axis = 2; axis <= x.shape.size(); ++axis) node.mutable_reduce()->add_axes(axis);
  return Apply(node, {x.name});
}

auto ProgramBuilder::Flatten(const Value& x) -> Value {
  v1::Node node;
  node.mutable_flatten();
  return Apply(node, {x.name});
}

auto ProgramBuilder::Reshape(const Value& x, const Shape& shape) -> Value {
  v1::Node node;
  node.mutable_reshape()->add_shape(-1);
  node.mutable_reshape()->mutable_shape()->Add(shape.begin(), shape.end());
  return Apply(node, {x.name});
}

absl::StatusOr<v1::Program> ProgramBuilder::Build(const Value& logits) const {
  GW_RETURN_IF_ERROR(status_);
  v1::Program program = program_;
  program.set_output(logits.name);
  GW_RETURN_IF_ERROR(ValidateProgram(program));
  return program;
}

}  // namespace gradwire
