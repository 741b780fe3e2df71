#include "trainer/models/builder.h"

#include <cmath>

#include "trainer/ops/graph.h"
#include "trainer/ops/shape_rules.h"

namespace gradwire {

using Value = ProgramBuilder::Value;
using Weight = ProgramBuilder::Weight;

Value ProgramBuilder::Input(const std::string& name, const Shape& shape) {
  status_.Update(Annotate(ValidateShape(shape), "input '" + name + "'"));
  v1::Input& input = *program_.add_inputs();
  input.set_name(name);
  input.mutable_shape()->Add(shape.begin(), shape.end());
  return {name, shape};
}

Weight ProgramBuilder::Parameter(const std::string& name, const Shape& shape, float bound) {
  status_.Update(Annotate(ValidateShape(shape), "parameter '" + name + "'"));
  v1::Parameter& parameter = *program_.add_parameters();
  parameter.set_name(name);
  parameter.mutable_shape()->Add(shape.begin(), shape.end());
  parameter.set_uniform(bound);
  return {name, shape};
}

std::vector<Weight> ProgramBuilder::LayerWeights(const std::string& name, const Shape& shape,
                                                 bool bias) {
  double fan_in = 1;
  for (size_t i = 1; i < shape.size(); ++i) fan_in *= shape[i];
  const float bound = 1 / std::sqrt(fan_in);
  std::vector<Weight> weights = {Parameter(name + ".weight", shape, bound)};
  if (bias) weights.push_back(Parameter(name + ".bias", {shape[0]}, bound));
  return weights;
}

Value ProgramBuilder::AddNode(const std::string& label, v1::Node node, const Value& x,
                              const std::vector<Weight>& weights) {
  if (!status_.ok()) return {};
  node.set_output(absl::StrCat(label, ":", program_.nodes_size()));
  node.add_inputs(x.name);
  std::vector<Shape> shapes = {{1}};
  shapes[0].insert(shapes[0].end(), x.shape.begin(), x.shape.end());
  for (const Weight& weight : weights) {
    node.add_inputs(weight.name);
    shapes.push_back(weight.shape);
  }
  const absl::StatusOr<ResolvedOp> resolved = ResolveOp(node, shapes);
  status_ = Annotate(resolved.ok() ? ValidateShape(resolved->output) : resolved.status(),
                     "layer '" + label + "'");
  if (!status_.ok()) return {};
  *program_.add_nodes() = node;
  return {node.output(), {resolved->output.begin() + 1, resolved->output.end()}};
}

Value ProgramBuilder::Linear(const std::string& name, const Value& x, int64_t features) {
  v1::Node node;
  node.mutable_linear();
  return AddNode(name, node, x,
                 LayerWeights(name, {features, x.shape.empty() ? 1 : x.shape[0]}, true));
}

Value ProgramBuilder::Linear(const Value& x, const Weight& weight,
                             const std::optional<Weight>& bias) {
  v1::Node node;
  node.mutable_linear();
  return AddNode("linear", node, x, bias ? std::vector{weight, *bias} : std::vector{weight});
}

Value ProgramBuilder::Conv(const std::string& name, const Value& x, const ConvOptions& options) {
  v1::Node node;
  node.mutable_conv()->add_stride(options.stride);
  node.mutable_conv()->add_padding(options.padding);
  const Shape shape = {options.channels, x.shape.empty() ? 1 : x.shape[0], options.kernel,
                       options.kernel};
  return AddNode(name, node, x, LayerWeights(name, shape, options.bias));
}

Value ProgramBuilder::Relu(const Value& x) {
  v1::Node node;
  node.mutable_relu();
  return AddNode("relu", node, x);
}

Value ProgramBuilder::MaxPool(const Value& x, const PoolOptions& options) {
  v1::Node node;
  node.mutable_max_pool()->add_kernel(options.kernel);
  node.mutable_max_pool()->add_stride(options.stride.value_or(options.kernel));
  node.mutable_max_pool()->add_padding(options.padding);
  return AddNode("max_pool", node, x);
}

Value ProgramBuilder::Flatten(const Value& x) {
  v1::Node node;
  node.mutable_flatten();
  return AddNode("flatten", node, x);
}

absl::StatusOr<v1::Program> ProgramBuilder::Build(const Value& logits) const {
  GW_RETURN_IF_ERROR(status_);
  v1::Program program = program_;
  program.set_output(logits.name);
  GW_RETURN_IF_ERROR(ResolveGraph(program, 1).status());
  return program;
}

}  // namespace gradwire
