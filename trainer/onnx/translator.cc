#include "trainer/onnx/translator.h"

#include <algorithm>

#include "common/base/report.h"

namespace gradwire::onnx_io {
namespace {

absl::Status NeedsBatchSize() {
  return Invalid("it computes with the batch size, which differs from trainer to trainer");
}

template <typename List, typename Predicate>
void EraseIf(List& list, Predicate predicate) {
  list.erase(std::remove_if(list.begin(), list.end(), predicate), list.end());
}

}  // namespace

absl::Status Translator::AddInput(const onnx::ValueInfoProto& info) {
  if (!info.type().has_tensor_type()) return Invalid("it is not a tensor");
  const auto& type = info.type().tensor_type();
  if (type.elem_type() != onnx::TensorProto::FLOAT && !HoldsIds(type.elem_type())) {
    return UnsupportedType(type.elem_type());
  }
  const auto& dims = type.shape().dim();
  if (dims.empty()) return Invalid("it needs a shape, with the batch as its first axis");
  v1::Input input;
  input.set_name(info.name());
  input.set_ids(HoldsIds(type.elem_type()));
  for (int axis = 1; axis < dims.size(); ++axis) {
    if (!dims[axis].has_dim_value()) {
      return Invalid("its axis ", axis, " is dynamic, which only the batch axis may be");
    }
    input.add_shape(dims[axis].dim_value());
  }
  const int64_t batch = std::clamp<int64_t>(dims[0].dim_value(), 0, kMaxElements);
  if (!program_.inputs().empty() && batch != fixed_batch_) {
    return Invalid("its first axis differs from that of '", program_.inputs(0).name(),
                   "', but must be the batch");
  }
  fixed_batch_ = batch;
  GW_RETURN_IF_ERROR(lowering_.Add(input));
  names_[input.name()] = input.name();
  *program_.add_inputs() = std::move(input);
  return absl::OkStatus();
}

absl::Status Translator::AddInitializer(Initializer initializer) {
  v1::Constant& tensor = initializer.tensor;
  const std::string name = tensor.name();
  if (!initializer.role) {
    GW_ASSIGN_OR_RETURN(const std::string constant, EmitConstant(std::move(tensor)));
    names_[name] = constant;
    return absl::OkStatus();
  }
  v1::Parameter parameter;
  parameter.set_name(name);
  parameter.set_role(*initializer.role);
  parameter.mutable_shape()->Swap(tensor.mutable_shape());
  parameter.mutable_values()->mutable_data()->Swap(tensor.mutable_floats());
  GW_RETURN_IF_ERROR(lowering_.Add(parameter));
  names_[name] = name;
  *program_.add_parameters() = std::move(parameter);
  return absl::OkStatus();
}

absl::StatusOr<v1::Program> Translator::Finish(const std::string& output) {
  if (!Knows(output)) return Invalid("no node gives the output '", Printable(output), "'");
  if (names_[output].empty()) return Invalid("its output has no elements");
  if (!lowering_.Find(output).ok()) {
    v1::Node& identity = *program_.add_nodes();
    identity.mutable_identity();
    identity.add_inputs(names_[output]);
    identity.set_output(output);
  }
  program_.set_output(output);
  std::set<std::string> used = {output};
  for (auto node = program_.nodes().rbegin(); node != program_.nodes().rend(); ++node) {
    if (used.contains(node->output())) used.insert(node->inputs().begin(), node->inputs().end());
  }
  EraseIf(*program_.mutable_nodes(), [&](auto& node) { return !used.contains(node.output()); });
  EraseIf(*program_.mutable_constants(), [&](auto& one) { return !used.contains(one.name()); });
  EraseIf(*program_.mutable_parameters(),
          [&](auto& one) { return settings_.contains(one.name()) && !used.contains(one.name()); });
  return std::move(program_);
}

const onnx::AttributeProto* Translator::Attribute(absl::string_view name) const {
  for (const onnx::AttributeProto& attribute : node_->attribute()) {
    if (attribute.name() == name) return &attribute;
  }
  return nullptr;
}

int64_t Translator::Int(absl::string_view name, int64_t fallback) const {
  return Attribute(name) ? Attribute(name)->i() : fallback;
}

float Translator::Float(absl::string_view name, float fallback) const {
  return Attribute(name) ? Attribute(name)->f() : fallback;
}

std::string Translator::Text(absl::string_view name, absl::string_view fallback) const {
  return Attribute(name) ? Attribute(name)->s() : std::string(fallback);
}

Ids Translator::Ints(absl::string_view name) const {
  const onnx::AttributeProto* attribute = Attribute(name);
  return attribute ? Ids(attribute->ints().begin(), attribute->ints().end()) : Ids();
}

absl::StatusOr<Value> Translator::TypeOf(const std::string& name) const {
  if (name.empty()) return Invalid("an input is missing, or has no elements");
  return lowering_.Find(name);
}

bool Translator::HoldsBatchSize(const std::string& name) {
  if (!from_shape_.contains(name)) return false;
  const Ids ids = lowering_.ConstantIds(*lowering_.Find(name)).value_or(Ids());
  return std::any_of(ids.begin(), ids.end(),
                     [](int64_t id) { return id > kBatch >> 12 || id < -(kBatch >> 12); });
}

absl::StatusOr<Ids> Translator::Sizes(int input) {
  if (In(input).empty()) return Ids();
  GW_ASSIGN_OR_RETURN(const Value value, TypeOf(In(input)));
  if (std::optional<Ids> ids = lowering_.ConstantIds(value)) return *std::move(ids);
  return Invalid("its input '", Printable(node_->input(input)), "' must be constant integers");
}

absl::StatusOr<Ids> Translator::Integers(int input) {
  if (HoldsBatchSize(In(input))) return NeedsBatchSize();
  return Sizes(input);
}

absl::StatusOr<float> Translator::Number(int input) {
  GW_ASSIGN_OR_RETURN(const Value value, TypeOf(In(input)));
  if (value.count() == 1 && value.ids) {
    GW_ASSIGN_OR_RETURN(const Ids ids, Integers(input));
    return ids[0];
  }
  if (value.count() == 1) {
    if (const auto floats = lowering_.ConstantFloats(value)) return floats->front();
    for (const v1::Parameter& parameter : program_.parameters()) {
      if (parameter.name() != In(input)) continue;
      const bool trained = parameter.role() == v1::Parameter::TRAINED;
      if (trained && own_weights_) {
        return Invalid("its input '", Printable(parameter.name()),
                       "' is a parameter, but only a constant is supported there");
      }
      if (trained) settings_.insert(parameter.name());
      return parameter.values().data(0);
    }
  }
  return Invalid("its input '", Printable(node_->input(input)), "' must be one constant number");
}

absl::StatusOr<Ids> Translator::Moved(int input, absl::string_view attribute, int64_t since) {
  if (opset_ < since ? Has(input) : Attribute(attribute) != nullptr) {
    return Invalid(attribute, " is ", opset_ < since ? "an attribute" : "an input", " in opset ",
                   opset_);
  }
  return opset_ < since ? Ints(attribute) : Integers(input);
}

std::string Translator::NewName() {
  const std::string stem = node_ == nullptr ? "constant" : node_->output(0);
  return absl::StrCat(stem, ":", program_.nodes_size() + program_.constants_size());
}

Name Translator::Emit(v1::Node node, const std::vector<std::string>& inputs) {
  for (const std::string& input : inputs) GW_RETURN_IF_ERROR(TypeOf(input).status());
  node.mutable_inputs()->Assign(inputs.begin(), inputs.end());
  node.set_output(NewName());
  GW_RETURN_IF_ERROR(lowering_.Add(node));
  const std::string& name = (*program_.add_nodes() = std::move(node)).output();
  for (const std::string& input : inputs) {
    if (!HoldsBatchSize(input)) continue;
    if (!lowering_.ConstantIds(*lowering_.Find(name))) return NeedsBatchSize();
    from_shape_.insert(name);
  }
  return name;
}

Name Translator::EmitInstead(const v1::Node& node) {
  std::vector<std::string> inputs(node_->input_size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = In(i);
  return Emit(node, inputs);
}

absl::Status Translator::CheckSize() const {
  constexpr int64_t kMaxComputed = 1 << 24;
  if (computed_ <= kMaxComputed) return absl::OkStatus();
  return Exhausted("its nodes compute constants of more than ", kMaxComputed, " elements in all");
}

Name Translator::EmitConstant(v1::Constant constant) {
  if (constant.floats().empty() && constant.ids().empty()) return "";
  constant.set_name(NewName());
  GW_RETURN_IF_ERROR(lowering_.Add(constant));
  return (*program_.add_constants() = std::move(constant)).name();
}

Name Translator::EmitIds(const Ids& ids, const Shape& shape) {
  v1::Constant constant;
  constant.mutable_shape()->Add(shape.begin(), shape.end());
  constant.mutable_ids()->Add(ids.begin(), ids.end());
  computed_ += ids.size();
  GW_ASSIGN_OR_RETURN(std::string name, EmitConstant(std::move(constant)));
  if (!name.empty()) from_shape_.insert(name);
  return name;
}

Name Translator::EmitFloat(float value) {
  v1::Constant constant;
  constant.add_floats(value);
  return EmitConstant(std::move(constant));
}

Name Translator::EmitBinary(v1::Binary::Function function, const Name& a, const Name& b) {
  if (!a.ok() || !b.ok()) return a.ok() ? b : a;
  v1::Node node;
  node.mutable_binary()->set_function(function);
  return Emit(node, {*a, *b});
}

Name Translator::EmitExpand(const Name& x, const Ids& sizes) {
  GW_RETURN_IF_ERROR(x.status());
  v1::Node node;
  node.mutable_expand();
  for (const int64_t size : sizes) {
    if (size < 1) return Invalid("it expands to a size of ", size);
    if (size > kBatch) return NeedsBatchSize();
    node.mutable_expand()->add_shape(size == kBatch ? -1 : size);
  }
  return Emit(node, {*x});
}

Name Translator::EmitTranspose(const std::string& x, const Ids& order) {
  v1::Node node;
  node.mutable_transpose()->mutable_order()->Add(order.begin(), order.end());
  return Emit(node, {x});
}

Name Translator::EmitReshape(const Name& x, const Shape& shape, int batch_axis) {
  GW_RETURN_IF_ERROR(x.status());
  v1::Node node;
  node.mutable_reshape()->mutable_shape()->Add(shape.begin(), shape.end());
  if (batch_axis != Value::kUnbatched) node.mutable_reshape()->set_shape(batch_axis, -1);
  return Emit(node, {*x});
}

}  // namespace gradwire::onnx_io
