#include <google/protobuf/text_format.h>

#include <algorithm>

#include "common/base/file.h"
#include "common/base/fingerprint.h"
#include "trainer/onnx/converters.h"
#include "trainer/onnx/metadata.h"
#include "trainer/onnx/onnx.h"
#include "trainer/ops/rules.h"

namespace gradwire {
namespace onnx_io {
namespace {

using onnx::AttributeProto;
using onnx::NodeProto;
using onnx::TensorProto;

// The first that has Gelu.
constexpr int kOpset = 20, kIrVersion = 9;

AttributeProto& AddAttribute(NodeProto& node, const char* name,
                             AttributeProto::AttributeType type) {
  AttributeProto& attribute = *node.add_attribute();
  attribute.set_name(name);
  attribute.set_type(type);
  return attribute;
}

void SetInt(NodeProto& node, const char* name, int64_t value) {
  AddAttribute(node, name, AttributeProto::INT).set_i(value);
}

void SetFloat(NodeProto& node, const char* name, float value) {
  AddAttribute(node, name, AttributeProto::FLOAT).set_f(value);
}

template <typename List>
void SetInts(NodeProto& node, const char* name, const List& values) {
  AddAttribute(node, name, AttributeProto::INTS).mutable_ints()->Add(values.begin(), values.end());
}

void SetWindow(NodeProto& node, const std::array<Sweep, 2>& sweeps, int rank) {
  Ids kernel, strides, dilations, pads, ends;
  for (const Sweep& s : absl::MakeSpan(sweeps).subspan(4 - rank)) {
    kernel.push_back(s.kernel);
    strides.push_back(s.stride);
    dilations.push_back(s.dilation);
    pads.push_back(s.padding);
    ends.push_back(s.padding_end);
  }
  pads.insert(pads.end(), ends.begin(), ends.end());
  SetInts(node, "kernel_shape", kernel);
  SetInts(node, "strides", strides);
  SetInts(node, "dilations", dilations);
  SetInts(node, "pads", pads);
}

void Describe(onnx::ValueInfoProto& info, const std::string& name, const Value& value) {
  info.set_name(name);
  auto& type = *info.mutable_type()->mutable_tensor_type();
  type.set_elem_type(value.ids ? TensorProto::INT64 : TensorProto::FLOAT);
  type.mutable_shape()->add_dim()->set_dim_param("batch");
  for (int axis = 1; axis < value.rank(); ++axis) {
    type.mutable_shape()->add_dim()->set_dim_value(value.shape[axis]);
  }
}

class Exporter {
 public:
  Exporter(const v1::Program& program, onnx::GraphProto& graph)
      : program_(program), graph_(graph) {}

  absl::Status Run() {
    GW_RETURN_IF_ERROR(lowering_.Add(program_));
    for (const v1::Input& input : program_.inputs()) {
      Describe(*graph_.add_input(), input.name(), TypeOf(input.name()));
    }
    Describe(*graph_.add_output(), program_.output(), TypeOf(program_.output()));
    for (const v1::Constant& constant : program_.constants()) {
      AddConstant(constant).set_output(0, constant.name());
    }
    for (const v1::Node& node : program_.nodes()) {
      Convert(node, {node.inputs().begin(), node.inputs().end()}).set_output(0, node.output());
    }
    return absl::OkStatus();
  }

 private:
  Value TypeOf(const std::string& name) const { return *lowering_.Find(name); }

  NodeProto& Add(const std::string& op_type, const Names& inputs) {
    std::string name = absl::StrCat(op_type, "#", graph_.node_size());
    while (lowering_.Find(name).ok()) name += "#";
    NodeProto& node = *graph_.add_node();
    node.set_op_type(op_type);
    node.set_name(name);
    node.add_output(name);
    node.mutable_input()->Assign(inputs.begin(), inputs.end());
    return node;
  }

  NodeProto& Add(const std::string& op_type, const Names& inputs, const char* name, int64_t value) {
    NodeProto& node = Add(op_type, inputs);
    SetInt(node, name, value);
    return node;
  }

  NodeProto& AddConstant(const v1::Constant& constant) {
    NodeProto& node = Add("Constant", {});
    TensorProto& tensor = *AddAttribute(node, "value", AttributeProto::TENSOR).mutable_t();
    tensor.set_data_type(constant.floats().empty() ? TensorProto::INT64 : TensorProto::FLOAT);
    *tensor.mutable_dims() = constant.shape();
    *tensor.mutable_float_data() = constant.floats();
    *tensor.mutable_int64_data() = constant.ids();
    return node;
  }

  template <typename List = Ids>
  std::string Integers(const List& ids) {
    v1::Constant constant;
    constant.add_shape(ids.size());
    constant.mutable_ids()->Add(ids.begin(), ids.end());
    return AddConstant(constant).output(0);
  }

  std::string Number(float value) {
    v1::Constant constant;
    constant.add_floats(value);
    return AddConstant(constant).output(0);
  }

  NodeProto& Linear(const Names& in) {
    if (TypeOf(in[0]).rank() == 2) return Add("Gemm", in, "transB", 1);
    NodeProto& product = Add("MatMul", {in[0], Add("Transpose", {in[1]}).output(0)});
    return in.size() == 2 ? product : Add("Add", {product.output(0), in[2]});
  }

  NodeProto& Pool(const char* op_type, const v1::Pool& pool, const Names& in) {
    const std::array<Sweep, 2> sweeps = *rules::PoolSweeps(pool, TypeOf(in[0]));
    // Only where it adds a window, since this opset's shape inference keeps one that is all
    // padding.
    const bool ceil = std::any_of(sweeps.begin(), sweeps.end(), [](const Sweep& s) {
      return s.Source(s.out - 1, s.kernel - 1) >= s.in + s.padding_end;
    });
    NodeProto& node = Add(op_type, in, "ceil_mode", ceil);
    SetWindow(node, sweeps, TypeOf(in[0]).rank());
    return node;
  }

  NodeProto& Unary(const v1::Unary& unary, Names in) {
    const UnaryName& name = *std::find_if(std::begin(kUnaryNames), std::end(kUnaryNames),
                                          [&](auto& n) { return n.function == unary.function(); });
    if (name.function == v1::Unary::POW || name.function == v1::Unary::CLIP) {
      in.push_back(Number(unary.alpha()));
    }
    if (name.function == v1::Unary::CLIP) in.push_back(Number(unary.beta()));
    NodeProto& node = Add(name.op_type, in);
    if (name.alpha != 0) SetFloat(node, "alpha", unary.alpha());
    if (name.beta != 0) SetFloat(node, "beta", unary.beta());
    if (name.function == v1::Unary::GELU_TANH) {
      AddAttribute(node, "approximate", AttributeProto::STRING).set_s("tanh");
    }
    return node;
  }

  template <typename Norm>
  static NodeProto& WithEpsilon(NodeProto& node, const Norm& norm) {
    SetFloat(node, "epsilon", norm.has_epsilon() ? norm.epsilon() : rules::kDefaultEpsilon);
    return node;
  }

  NodeProto& Slice(const v1::Slice& slice, const std::string& x) {
    const int64_t step = slice.step() == 0 || slice.count() == 1 ? 1 : slice.step();
    const int64_t end = slice.start() + slice.count() * step;
    return Add("Slice", {x, Integers({slice.start()}), Integers({end < 0 ? INT64_MIN : end}),
                         Integers({slice.axis()}), Integers({step})});
  }

  NodeProto& Expand(const v1::Expand& expand, const std::string& x) {
    const auto& shape = expand.shape();
    if (std::count(shape.begin(), shape.end(), -1) == 0) return Add("Expand", {x, Integers(shape)});
    Names sizes;
    for (const int64_t size : shape) {
      sizes.push_back(size == -1 ? Add("Shape", {program_.inputs(0).name()}, "end", 1).output(0)
                                 : Integers({size}));
    }
    return Add("Expand", {x, Add("Concat", sizes, "axis", 0).output(0)});
  }

  // Returns the node that gives the result.
  NodeProto& Convert(const v1::Node& node, const Names& in) {
    switch (node.op_case()) {
      case v1::Node::kLinear:
        return Linear(in);
      case v1::Node::kMatMul:
        return Add("MatMul", in);
      case v1::Node::kConv: {
        NodeProto& conv = Add("Conv", in, "group", std::max<int64_t>(1, node.conv().groups()));
        const Value x = TypeOf(in[0]);
        SetWindow(conv, *rules::ConvSweeps(node.conv(), x, TypeOf(in[1])), x.rank());
        return conv;
      }
      case v1::Node::kMaxPool:
        return Pool("MaxPool", node.max_pool(), in);
      case v1::Node::kAveragePool: {
        NodeProto& pool = Pool("AveragePool", node.average_pool(), in);
        SetInt(pool, "count_include_pad", node.average_pool().count_padding());
        return pool;
      }
      case v1::Node::kBatchNorm: {
        NodeProto& norm = WithEpsilon(Add("BatchNormalization", in), node.batch_norm());
        if (node.batch_norm().has_momentum())
          SetFloat(norm, "momentum", 1 - node.batch_norm().momentum());
        return norm;
      }
      case v1::Node::kLayerNorm:
        return WithEpsilon(Add("LayerNormalization", in, "axis", node.layer_norm().axis()),
                           node.layer_norm());
      case v1::Node::kSoftmax:
        return Add(node.softmax().log() ? "LogSoftmax" : "Softmax", in, "axis",
                   node.softmax().axis());
      case v1::Node::kUnary:
        return Unary(node.unary(), in);
      case v1::Node::kBinary:
        return Add(kBinaryNames[node.binary().function()], in);
      case v1::Node::kReduce:
        if (node.reduce().axes().empty()) break;
        return Add(node.reduce().mean() ? "ReduceMean" : "ReduceSum",
                   {in[0], Integers(node.reduce().axes())}, "keepdims", node.reduce().keep_axes());
      case v1::Node::kConcat:
        return Add("Concat", in, "axis", node.concat().axis());
      case v1::Node::kSlice:
        return Slice(node.slice(), in[0]);
      case v1::Node::kGather:
        return Add("Gather", in, "axis", node.gather().axis());
      case v1::Node::kTranspose: {
        if (node.transpose().order().empty()) break;
        NodeProto& transpose = Add("Transpose", in);
        SetInts(transpose, "perm", node.transpose().order());
        return transpose;
      }
      case v1::Node::kFlatten:
        return Add("Flatten", in);
      case v1::Node::kReshape:
        return Add("Reshape", {in[0], Integers(node.reshape().shape())});
      case v1::Node::kExpand:
        return Expand(node.expand(), in[0]);
      case v1::Node::kToFloat:
        return Add("Cast", in, "to", TensorProto::FLOAT);
      case v1::Node::kDropout:
      case v1::Node::kDetach: {
        NodeProto& identity = Add("Identity", {in[0]});
        SetTrainingNode(node, identity);
        return identity;
      }
      case v1::Node::kIdentity:
      case v1::Node::kLookup:
      case v1::Node::OP_NOT_SET:
        break;
    }
    return Add("Identity", in);
  }

  const v1::Program& program_;
  onnx::GraphProto& graph_;
  Lowering lowering_;
};

void SetEntry(onnx::StringStringEntryProto& entry, const char* key, const absl::AlphaNum& value) {
  entry.set_key(key);
  entry.set_value(std::string(value.Piece()));
}

void AddInterface(const v1::Program& program, onnx::ModelProto& model) {
  v1::Program interface;
  *interface.mutable_inputs() = program.inputs();
  interface.set_loss(program.loss());
  interface.set_format(program.format());
  if (program.has_data_layout()) *interface.mutable_data_layout() = program.data_layout();
  for (const v1::Parameter& parameter : program.parameters()) {
    if (parameter.role() == v1::Parameter::TRAINED) continue;
    v1::Parameter& listed = *interface.add_parameters();
    listed.set_name(parameter.name());
    listed.set_role(parameter.role());
  }
  std::string text;
  google::protobuf::TextFormat::PrintToString(interface, &text);
  SetEntry(*model.add_metadata_props(), kInterfaceKey, text);
}

}  // namespace
}  // namespace onnx_io

absl::Status ExportOnnx(const v1::Program& program,
                        absl::Span<const absl::Span<const float>> weights, const std::string& path,
                        size_t max_inline_bytes) {
  onnx::ModelProto model;
  model.set_ir_version(onnx_io::kIrVersion);
  model.set_producer_name(onnx_io::kProducer);
  model.add_opset_import()->set_version(onnx_io::kOpset);
  onnx_io::AddInterface(program, model);
  onnx::GraphProto& graph = *model.mutable_graph();
  graph.set_name("model");
  GW_RETURN_IF_ERROR(onnx_io::Exporter(program, graph).Run());

  std::vector<absl::string_view> pieces;
  size_t total = 0, offset = 0;
  for (const absl::Span<const float> values : weights) {
    total += pieces.emplace_back(AsBytes(values)).size();
  }
  const std::filesystem::path data = path + ".data";
  for (size_t i = 0; i < pieces.size(); offset += pieces[i++].size()) {
    onnx::TensorProto& tensor = *graph.add_initializer();
    tensor.set_name(program.parameters(i).name());
    tensor.set_data_type(onnx::TensorProto::FLOAT);
    *tensor.mutable_dims() = program.parameters(i).shape();
    if (total <= max_inline_bytes) {
      tensor.set_raw_data(pieces[i].data(), pieces[i].size());
      continue;
    }
    tensor.set_data_location(onnx::TensorProto::EXTERNAL);
    onnx_io::SetEntry(*tensor.add_external_data(), "location", data.filename().string());
    onnx_io::SetEntry(*tensor.add_external_data(), "offset", offset);
    onnx_io::SetEntry(*tensor.add_external_data(), "length", pieces[i].size());
  }
  if (total > max_inline_bytes) GW_RETURN_IF_ERROR(WriteFileAtomically(data, pieces));
  std::string bytes;
  if (!model.SerializeToString(&bytes)) return Exhausted("the graph is too large for ", path);
  return WriteFileAtomically(path, {bytes});
}

}  // namespace gradwire
