#include "trainer/ops/lowering.h"

#include <algorithm>
#include <cstring>

#include "common/base/report.h"
#include "common/plan/limits.h"
#include "common/rows/table_spec.h"
#include "common/tensor/shape.h"
#include "trainer/ops/initializer.h"
#include "trainer/ops/rules.h"

namespace gradwire {
namespace {

using Buffer = Graph::Buffer;

// The most floats that are computed at once for one node, and for all of a program's. Shape
// arithmetic is far smaller.
constexpr size_t kMaxFolded = 1 << 16, kMaxFoldedInAll = 1 << 24;

struct Rule {
  v1::Node::OpCase op;
  rules::Result (*lower)(Lowering&, const v1::Node&, rules::Inputs);
  int min_inputs;
  int max_inputs;
  bool takes_ids = false;
};

constexpr Rule kRules[] = {
    {v1::Node::kLinear, rules::Linear, 2, 3},
    {v1::Node::kMatMul, rules::MatMul, 2, 2},
    {v1::Node::kConv, rules::Conv, 2, 3},
    {v1::Node::kMaxPool, rules::Pool, 1, 1},
    {v1::Node::kAveragePool, rules::Pool, 1, 1},
    {v1::Node::kBatchNorm, rules::BatchNorm, 5, 5},
    {v1::Node::kLayerNorm, rules::LayerNorm, 2, 3},
    {v1::Node::kDropout, rules::Dropout, 1, 1},
    {v1::Node::kSoftmax, rules::Softmax, 1, 1},
    {v1::Node::kUnary, rules::Unary, 1, 1},
    {v1::Node::kReduce, rules::Reduce, 1, 1},
    {v1::Node::kBinary, rules::Binary, 2, 2, true},
    {v1::Node::kConcat, rules::Concat, 1, 1 << 16, true},
    {v1::Node::kSlice, rules::Slice, 1, 1, true},
    {v1::Node::kGather, rules::Gather, 2, 2, true},
    {v1::Node::kLookup, rules::Lookup, 1, 1, true},
    {v1::Node::kTranspose, rules::Transpose, 1, 1, true},
    {v1::Node::kFlatten, rules::Flatten, 1, 1, true},
    {v1::Node::kReshape, rules::Reshape, 1, 1, true},
    {v1::Node::kExpand, rules::Expand, 1, 1, true},
    {v1::Node::kIdentity, rules::Identity, 1, 1, true},
    {v1::Node::kDetach, rules::Detach, 1, 2, true},
    {v1::Node::kToFloat, rules::ToFloat, 1, 1, true},
};

DType TypeOf(const Value& value) { return value.ids ? DType::kInt64 : DType::kFloat32; }

Buffer ConstantBuffer(Contents contents, const void* data) {
  Buffer buffer{.kind = Buffer::kConstant, .count = contents.count, .type = contents.type};
  buffer.words.resize((contents.floats() + 1) / 2);
  if (data != nullptr) std::memcpy(buffer.words.data(), data, contents.bytes());
  return buffer;
}

Sizes Permuted(const Sizes& sizes, const std::vector<int>& order) {
  Sizes permuted(order.size());
  for (size_t i = 0; i < order.size(); ++i) permuted[i] = sizes[order[i]];
  return permuted;
}

// 0 along the axes of size 1.
Sizes BroadcastStrides(const Value& value) {
  Sizes strides = value.strides;
  for (int axis = 0; axis < value.rank(); ++axis) strides[axis] *= value.shape[axis] != 1;
  return strides;
}

}  // namespace

absl::Status Lowering::Define(const std::string& name, const Value& value) {
  if (name.empty()) return Invalid("it has no name");
  if (!tables_.contains(name) && values_.emplace(name, value).second) return absl::OkStatus();
  return Invalid("the name is used twice");
}

absl::Status Lowering::DefineBuffer(const std::string& name, Value value, Buffer buffer) {
  buffer.count = value.count();
  buffer.type = TypeOf(value);
  const std::vector<int> order = RowMajor(value.rank());
  return Define(name, Placed(std::move(value), graph_.AddBuffer(std::move(buffer)), order));
}

absl::Status Lowering::Add(const v1::Input& input) {
  Value value{.shape = {options_.rows}, .ids = input.ids(), .list = input.list(), .batch_axis = 0};
  value.shape.insert(value.shape.end(), input.shape().begin(), input.shape().end());
  GW_RETURN_IF_ERROR(ValidateShape(value.shape));
  if (input.ids() ? input.pixels() : !input.vocabulary().empty()) {
    return Invalid("only floats can be pixels, and only ids can have a vocabulary");
  }
  if (input.list() && (!input.ids() || value.rank() > 1 || !input.vocabulary().empty())) {
    return Invalid("a list needs `ids`, and has neither a shape nor a vocabulary");
  }
  if (!v1::Input::Transform_IsValid(input.transform()) || (input.ids() && input.transform() != 0)) {
    return Invalid("its transform is unknown, or it holds ids");
  }
  if (input.transform() == v1::Input::STANDARD_LOG &&
      !(std::isfinite(input.mean()) && input.deviation() > 0)) {
    return Invalid("STANDARD_LOG needs a finite mean, and a deviation above 0");
  }
  return DefineBuffer(input.name(), value, {.kind = Buffer::kInput, .index = input_count_++});
}

absl::Status Lowering::Add(const v1::Parameter& parameter) {
  if (parameter.name() == "__metadata__") return Invalid("safetensors reserves the name");
  if (!v1::Parameter::Role_IsValid(parameter.role())) return Invalid("its role is unknown");
  const Value value{.shape = {parameter.shape().begin(), parameter.shape().end()}};
  GW_RETURN_IF_ERROR(ValidateShape(value.shape));
  GW_RETURN_IF_ERROR(ValidateInitializer(parameter, value.count()));
  roles_.push_back(parameter.role());
  graph_.contributions.push_back(Graph::kNone);
  return DefineBuffer(parameter.name(), value,
                      {.kind = Buffer::kParameter,
                       .index = static_cast<int>(roles_.size() - 1),
                       .needs_gradient = parameter.role() == v1::Parameter::TRAINED});
}

absl::Status Lowering::Add(const v1::Table& table) {
  const std::string& name = table.name();
  if (name.empty()) return Invalid("it has no name");
  if (values_.contains(name) || tables_.contains(name) || values_.contains(name + ".ids") ||
      values_.contains(name + ".rows")) {
    return Invalid("the name is used twice, or with .ids or .rows");
  }
  if (tables_.size() == kMaxTables) return Invalid("a model has at most ", kMaxTables, " tables");
  v1::TableSpec spec;
  spec.set_width(std::clamp<int64_t>(table.width(), 0, UINT32_MAX));
  spec.set_uniform(table.uniform());
  spec.set_constant(table.constant());
  *spec.mutable_limits() = table.limits();
  GW_RETURN_IF_ERROR(ValidateTableSpec(spec));
  tables_.emplace(name, Table{static_cast<int>(tables_.size()), table.width(), table.frozen()});
  return absl::OkStatus();
}

absl::StatusOr<Lowering::Table> Lowering::FindTable(const std::string& name) const {
  const auto found = tables_.find(name);
  if (found != tables_.end()) return found->second;
  return Invalid("'", name, "' is no table");
}

absl::Status Lowering::Add(const v1::Constant& constant) {
  const Value value{.shape = {constant.shape().begin(), constant.shape().end()},
                    .ids = constant.floats().empty()};
  GW_RETURN_IF_ERROR(ValidateShape(value.shape));
  if ((value.ids ? constant.ids_size() : constant.floats_size()) != value.count() ||
      (!value.ids && !constant.ids().empty())) {
    return Invalid("it needs either ", value.count(), " floats or as many ids");
  }
  const void* data =
      value.ids ? static_cast<const void*>(constant.ids().data()) : constant.floats().data();
  return DefineBuffer(constant.name(), value, ConstantBuffer({value.count(), TypeOf(value)}, data));
}

absl::Status Lowering::Add(const v1::Node& node) {
  const Rule* rule = std::find_if(std::begin(kRules), std::end(kRules),
                                  [&](const Rule& r) { return r.op == node.op_case(); });
  if (rule == std::end(kRules)) return Invalid("it has no operator");
  if (node.inputs_size() < rule->min_inputs || node.inputs_size() > rule->max_inputs) {
    return Invalid(
        "it takes ", node.inputs_size() < rule->min_inputs ? "at least " : "at most ",
        Count(std::clamp(node.inputs_size(), rule->min_inputs, rule->max_inputs), "input"),
        ", not ", node.inputs_size());
  }
  std::vector<Value> inputs;
  for (const std::string& name : node.inputs()) {
    GW_ASSIGN_OR_RETURN(inputs.emplace_back(), Find(name));
    if (inputs.back().ids && !rule->takes_ids) return Invalid("'", name, "' holds ids, not floats");
    if (inputs.back().list && !node.has_lookup()) {
      return Invalid("'", name, "' is a list, which only a lookup can read");
    }
  }
  graph_.node = node.output();
  GW_ASSIGN_OR_RETURN(const Value output, rule->lower(*this, node, inputs));
  return Define(node.output(), output);
}

absl::Status Lowering::Add(const v1::Program& program) {
  for (const v1::Input& input : program.inputs()) {
    GW_RETURN_IF_ERROR(Annotate(Add(input), "input '" + input.name() + "'"));
  }
  for (const v1::Parameter& parameter : program.parameters()) {
    GW_RETURN_IF_ERROR(Annotate(Add(parameter), "parameter '" + parameter.name() + "'"));
  }
  for (const v1::Table& table : program.tables()) {
    GW_RETURN_IF_ERROR(Annotate(Add(table), "table '" + table.name() + "'"));
  }
  for (const v1::Constant& constant : program.constants()) {
    GW_RETURN_IF_ERROR(Annotate(Add(constant), "constant '" + constant.name() + "'"));
  }
  for (const v1::Node& node : program.nodes()) {
    GW_RETURN_IF_ERROR(Annotate(Add(node), "node '" + node.output() + "'"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Value> Lowering::Find(const std::string& name) const {
  const auto found = values_.find(name);
  if (found != values_.end()) return found->second;
  return Invalid("'", name, "' is no input, parameter, constant or earlier node");
}

std::optional<std::vector<int64_t>> Lowering::ConstantIds(const Value& value) {
  if (!value.ids || graph_.buffers[value.buffer].kind != Buffer::kConstant) return {};
  const Buffer& buffer = graph_.buffers[Plain(value).buffer];
  if (buffer.kind != Buffer::kConstant) return {};
  return buffer.words;
}

std::optional<std::vector<float>> Lowering::ConstantFloats(const Value& value) {
  if (value.ids || graph_.buffers[value.buffer].kind != Buffer::kConstant) return {};
  const Buffer& buffer = graph_.buffers[Plain(value).buffer];
  if (buffer.kind != Buffer::kConstant) return {};
  std::vector<float> floats(buffer.count);
  std::memcpy(floats.data(), buffer.words.data(), floats.size() * sizeof(float));
  return floats;
}

Value Lowering::Placed(Value type, int buffer, const std::vector<int>& order) {
  type.buffer = buffer;
  type.strides = StridesInOrder(type.shape, order);
  return type;
}

Value Lowering::Arrange(const Value& value, const std::vector<int>& order) {
  const CopyOp copy{Permuted(value.shape, order), Permuted(value.strides, order)};
  return Placed(value, EmitCopy(value, copy), order);
}

int Lowering::Expanded(const Value& value, const Shape& shape) {
  return EmitCopy(
      Plain(value),
      {shape, BroadcastStrides(Placed(value.WithRank(shape.size()), 0, RowMajor(shape.size())))});
}

int Lowering::EmitCopy(const Value& from, CopyOp copy) {
  MergeAxes(copy.shape, {&copy.strides});
  copy.viewed = from.count();
  const int64_t count = ElementCount(copy.shape);
  if (count == copy.viewed && copy.strides == Sizes{1}) return from.buffer;
  return from.ids ? *EmitIds(copy, {from.buffer}, count)
                  : graph_.Emit(copy, {from.buffer}, {count});
}

absl::StatusOr<int> Lowering::EmitIds(IdOp op, const std::vector<int>& inputs, int64_t count) {
  const Contents contents(count,
                          std::holds_alternative<ToFloatOp>(op) ? DType::kFloat32 : DType::kInt64);
  std::vector<const void*> constants;
  for (const int input : inputs) {
    const Buffer& buffer = graph_.buffers[input];
    if (buffer.kind == Buffer::kConstant) constants.push_back(buffer.words.data());
  }
  if (constants.size() == inputs.size() && contents.floats() <= kMaxFolded &&
      (folded_floats_ += contents.floats()) <= kMaxFoldedInAll) {
    Buffer folded = ConstantBuffer(contents, nullptr);
    if (const auto error = RunIdOp(op, constants, folded.words.data())) {
      return Invalid(error->message);
    }
    return graph_.AddBuffer(std::move(folded));
  }
  const int output =
      graph_.AddBuffer({.kind = Buffer::kFromHost, .count = count, .type = contents.type});
  graph_.id_instructions.push_back({std::move(op), inputs, output, graph_.node});
  return output;
}

absl::StatusOr<Value> Lowering::Combine(Arithmetic arithmetic, const Value& left,
                                        const Value& right) {
  if (left.ids != right.ids) return Invalid("one input holds ids and the other floats");
  GW_ASSIGN_OR_RETURN(const Value out, Broadcast(left, right));
  Value a = left.WithRank(out.rank()), b = right.WithRank(out.rank());
  const std::vector<int> order = a.shape == out.shape   ? a.Order()
                                 : b.shape == out.shape ? b.Order()
                                                        : RowMajor(out.rank());
  a = Arrange(a, order);
  b = Arrange(b, order);
  BinaryOp op{arithmetic, Permuted(out.shape, order), Permuted(BroadcastStrides(a), order),
              Permuted(BroadcastStrides(b), order)};
  MergeAxes(op.shape, {&op.a_strides, &op.b_strides});
  if (!out.ids) return Placed(out, graph_.Emit(op, {a.buffer, b.buffer}, {out.count()}), order);
  GW_ASSIGN_OR_RETURN(const int buffer, EmitIds(op, {a.buffer, b.buffer}, out.count()));
  return Placed(out, buffer, order);
}

Value Lowering::Apply(Function function, const Value& value) {
  Value out = value;
  out.buffer = graph_.Emit(UnaryOp{function, value.count()}, {value.buffer}, {value.count()});
  return out;
}

Value Lowering::Scalar(float number) {
  return {.buffer = graph_.AddBuffer(ConstantBuffer(1, &number))};
}

std::optional<int> Lowering::StatisticOf(const Value& value) const {
  const Buffer& buffer = graph_.buffers[value.buffer];
  if (buffer.kind != Buffer::kParameter || roles_[buffer.index] != v1::Parameter::STATISTIC) {
    return {};
  }
  return buffer.index;
}

}  // namespace gradwire
