#include "trainer/onnx/weights.h"

#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/report.h"

namespace gradwire::onnx_io {
namespace {

using onnx::NodeProto;
using Names = std::vector<std::string>;

constexpr char kAdvice[] =
    "export it in training mode with optimize=False, or with dynamo=False, "
    "training=TrainingMode.TRAINING and do_constant_folding=False";

// The numbers of `metadata_props`, which older releases of ONNX's protos do not know.
constexpr int kGraphMetadata = 16, kValueMetadata = 4, kNodeMetadata = 9;

std::string Metadata(const google::protobuf::Message& message, int number, absl::string_view key) {
  const auto* reflection = message.GetReflection();
  Names entries;
  if (const auto* field = message.GetDescriptor()->FindFieldByNumber(number)) {
    for (int i = 0; i < reflection->FieldSize(message, field); ++i) {
      entries.push_back(reflection->GetRepeatedMessage(message, field, i).SerializeAsString());
    }
  }
  const auto& unknown = reflection->GetUnknownFields(message);
  for (int i = 0; i < unknown.field_count(); ++i) {
    const auto& field = unknown.field(i);
    if (field.number() == number && field.type() == field.TYPE_LENGTH_DELIMITED) {
      entries.push_back(field.length_delimited());
    }
  }
  for (const std::string& bytes : entries) {
    onnx::StringStringEntryProto entry;
    if (entry.ParseFromString(bytes) && entry.key() == key) return entry.value();
  }
  return "";
}

// What stands between single quotes.
Names Quoted(const std::string& text) {
  const Names parts = absl::StrSplit(text, '\'');
  Names quoted;
  for (size_t i = 1; i + 1 < parts.size(); i += 2) quoted.push_back(parts[i]);
  return quoted;
}

// "fc.weight" for "fc.bias"; empty if `name` does not end in `from`.
std::string Sibling(absl::string_view name, absl::string_view from, absl::string_view to) {
  return absl::ConsumeSuffix(&name, from) ? absl::StrCat(name, to) : "";
}

bool UsesBatchStatistics(const NodeProto& batch_norm) {
  for (const onnx::AttributeProto& attribute : batch_norm.attribute()) {
    if (attribute.name() == "training_mode") return attribute.i() != 0;
  }
  return batch_norm.output_size() > 1;
}

bool IsOneValue(const v1::Constant& tensor) {
  const auto& floats = tensor.floats();
  return std::adjacent_find(floats.begin(), floats.end(), std::not_equal_to()) == floats.end();
}

class Recovery {
 public:
  Recovery(onnx::ModelProto& model, std::list<Initializer>& initializers, Names& notes)
      : graph_(*model.mutable_graph()), initializers_(initializers), notes_(notes) {
    for (Initializer& initializer : initializers)
      by_name_[initializer.tensor.name()] = &initializer;
  }

  absl::Status Run(bool from_pytorch, Use use) {
    if (from_pytorch) ReadSignature();
    if (!targets_.empty()) {
      SeparateNormalizations();
      RestoreBiases();
    } else if (from_pytorch) {
      SeparateIdentities();
    }
    if (from_pytorch) RestoreTransposedWeights();
    GW_RETURN_IF_ERROR(AssignRoles(use));
    return from_pytorch && use == Use::kTraining ? CheckWhatIsLost() : absl::OkStatus();
  }

 private:
  Initializer* Find(const std::string& name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? nullptr : found->second;
  }

  void Add(v1::Constant tensor, const std::string& name) {
    if (Find(name) != nullptr) return;
    tensor.set_name(name);
    by_name_[name] = &initializers_.emplace_back(Initializer{std::move(tensor)});
  }

  // The newer exporter lists the module's tensors, as in "p_fc_bias: PARAMETER target='fc.bias'".
  void ReadSignature() {
    const std::string signature =
        Metadata(graph_, kGraphMetadata, "pkg.torch.export.ExportedProgram.graph_signature");
    for (const absl::string_view line : absl::StrSplit(signature, '\n')) {
      const Names words = absl::StrSplit(line, absl::ByAnyChar(": "), absl::SkipEmpty());
      const Names target = Quoted(std::string(line));
      if (words.size() < 2 || target.empty()) continue;
      if (words[1] == "PARAMETER") parameters_.insert(target[0]);
      if (words[1] == "BUFFER" && !absl::EndsWith(line, "False")) buffers_.insert(target[0]);
      if (words[1] == "BUFFER_MUTATION") updated_.insert(target[0]);
      if (words[1] == "PARAMETER" || words[1] == "BUFFER") targets_[words[0]] = target[0];
    }
    for (const onnx::ValueInfoProto& value : graph_.value_info()) {
      for (const std::string& source :
           Quoted(Metadata(value, kValueMetadata, "pkg.onnxscript.optimizer.folded_from"))) {
        folded_from_[value.name()].push_back(source);
      }
    }
  }

  // The module's tensors that the node's line of source names, if the file still has it.
  Names TensorsInSource(const NodeProto& node) const {
    Names named;
    const std::string source = Metadata(node, kNodeMetadata, "pkg.torch.onnx.fx_node");
    for (const absl::string_view word : absl::StrSplit(source, absl::ByAnyChar("%(), "))) {
      const auto target = targets_.find(std::string(word));
      if (target != targets_.end()) named.push_back(target->second);
    }
    return named;
  }

  // Fresh scales and biases are all equal, and so get merged. The node's source names the real
  // ones.
  void SeparateNormalizations() {
    for (NodeProto& node : *graph_.mutable_node()) {
      if (!absl::EndsWith(node.op_type(), "Normalization")) continue;
      const Names named = TensorsInSource(node);
      for (int i = 1; named.size() + 1 == size_t(node.input_size()) && i < node.input_size(); ++i) {
        if (const Initializer* merged = Find(node.input(i))) {
          Add(merged->tensor, named[i - 1]);
          node.set_input(i, named[i - 1]);
        }
      }
    }
  }

  void RestoreBiases() {
    for (NodeProto& node : *graph_.mutable_node()) {
      if ((node.op_type() != "Gemm" && node.op_type() != "Conv") || node.input_size() != 2)
        continue;
      const Initializer* weight = Find(node.input(1));
      const std::string bias = Sibling(node.input(1), "weight", "bias");
      if (weight == nullptr || weight->tensor.shape().empty() || weight->tensor.floats().empty() ||
          !parameters_.contains(bias) || (Find(bias) != nullptr && !restored_.contains(bias))) {
        continue;
      }
      v1::Constant zeros;
      zeros.add_shape(weight->tensor.shape(0));
      zeros.mutable_floats()->Resize(zeros.shape(0), 0);
      Add(std::move(zeros), bias);
      restored_.insert(bias);
      node.add_input(bias);
    }
  }

  // The older exporter replaces a tensor that equals another with an Identity of that one.
  void SeparateIdentities() {
    auto& nodes = *graph_.mutable_node();
    const auto separate = [&](const NodeProto& node) {
      if (node.op_type() != "Identity" || node.input_size() != 1 || node.output_size() != 1 ||
          Find(node.input(0)) == nullptr || absl::StartsWith(node.output(0), "/")) {
        return false;
      }
      Add(Find(node.input(0))->tensor, node.output(0));
      return true;
    };
    nodes.erase(std::remove_if(nodes.begin(), nodes.end(), separate), nodes.end());
  }

  // The weight of the linear layer that became this MatMul, or nothing.
  std::string WeightBehind(const NodeProto& product) const {
    if (const auto folded = folded_from_.find(product.input(1)); folded != folded_from_.end()) {
      const std::string& source = folded->second[0];
      return folded->second.size() == 1 && absl::EndsWith(source, "weight") ? source : "";
    }
    if (!absl::StartsWith(product.input(1), "onnx::MatMul")) return "";
    for (const NodeProto& add : graph_.node()) {
      if (add.op_type() == "Add" && add.input_size() == 2 && add.input(1) == product.output(0)) {
        return Sibling(add.input(0), "bias", "weight");
      }
    }
    return "";
  }

  // The older exporter leaves no other trace of a tie.
  std::optional<std::string> TiedTo(const v1::Constant& weight, const Initializer& folded) const {
    const auto same = [](const auto& a, const auto& b) {
      return std::equal(a.begin(), a.end(), b.begin(), b.end());
    };
    for (const Initializer& other : initializers_) {
      if (&other != &folded && same(other.tensor.shape(), weight.shape()) &&
          same(other.tensor.floats(), weight.floats()) && !IsOneValue(weight) &&
          IsTable(other.tensor.name())) {
        return other.tensor.name();
      }
    }
    return {};
  }

  bool IsTable(const std::string& name) const {
    return std::any_of(graph_.node().begin(), graph_.node().end(), [&](const NodeProto& node) {
      return node.op_type() == "Gather" && !node.input().empty() && node.input(0) == name;
    });
  }

  void RestoreTransposedWeights() {
    google::protobuf::RepeatedPtrField<NodeProto> nodes;
    for (const NodeProto& node : graph_.node()) {
      const bool product =
          node.op_type() == "MatMul" && node.input_size() == 2 && node.output_size() == 1;
      const Initializer* folded = product ? Find(node.input(1)) : nullptr;
      std::string name = folded == nullptr ? "" : WeightBehind(node);
      if (!name.empty() && folded->tensor.shape_size() == 2 && !folded->tensor.floats().empty()) {
        v1::Constant weight = folded->tensor;
        const int64_t rows = weight.shape(0), columns = weight.shape(1);
        weight.mutable_shape()->SwapElements(0, 1);
        for (int64_t i = 0; i < rows * columns; ++i) {
          weight.set_floats(i % columns * rows + i / columns, folded->tensor.floats(i));
        }
        if (targets_.empty()) name = TiedTo(weight, *folded).value_or(name);
        Add(std::move(weight), name);
        by_name_.erase(node.input(1));
        initializers_.remove_if([&](const Initializer& other) { return &other == folded; });
        NodeProto& transpose = *nodes.Add();
        transpose.set_op_type("Transpose");
        transpose.add_input(name);
        transpose.add_output(node.input(1));
      }
      *nodes.Add() = node;
    }
    graph_.mutable_node()->Swap(&nodes);
  }

  bool IsFoldedParameter(const std::string& name) const {
    const auto folded = folded_from_.find(name);
    return folded != folded_from_.end() &&
           std::any_of(folded->second.begin(), folded->second.end(),
                       [&](const std::string& source) { return parameters_.contains(source); });
  }

  absl::Status AssignRoles(Use use) {
    for (auto& [tensor, role] : initializers_) {
      const std::string& name = tensor.name();
      if (tensor.floats().empty()) continue;
      if (buffers_.contains(name)) {
        role = v1::Parameter::FROZEN;
      } else if (targets_.empty() ? !absl::StartsWith(name, "val_") || tensor.floats_size() > 1
                                  : parameters_.contains(name) || IsFoldedParameter(name)) {
        role = v1::Parameter::TRAINED;
      }
    }
    int fixed = 0;
    for (const NodeProto& node : graph_.node()) {
      if (node.op_type() != "BatchNormalization" || node.input_size() != 5) continue;
      // The newer exporter writes training_mode=0 in either mode.
      const bool updates =
          use == Use::kTraining && (UsesBatchStatistics(node) || updated_.contains(node.input(3)));
      fixed += !updates;
      for (const int i : {3, 4}) {
        Initializer* statistic = Find(node.input(i));
        if (updates && statistic == nullptr) {
          return Invalid("node '", Printable(node.name()), "' (BatchNormalization): its running ",
                         "statistics must be initializers");
        }
        if (use == Use::kTraining && parameters_.contains(node.input(i))) {
          return Invalid("the exporter merged running statistics with ", Printable(node.input(i)),
                         "; ", kAdvice);
        }
        if (statistic == nullptr || statistic->tensor.floats().empty()) continue;
        statistic->role = updates ? v1::Parameter::STATISTIC : v1::Parameter::FROZEN;
      }
    }
    if (fixed > 0 && use == Use::kTraining) {
      notes_.push_back(absl::StrCat(Count(fixed, "batch normalization"),
                                    " exported for inference will use the stored statistics, and "
                                    "leave them as they are"));
    }
    return absl::OkStatus();
  }

  // A tensor that several nodes read may be tied, or stand for several of the module's. It does if
  // it is one repeated value, or a reader's source names a tensor that is gone.
  std::string MergedTensor() const {
    std::map<std::string, int> readers;
    for (const NodeProto& node : graph_.node()) {
      for (const std::string& input : node.input()) ++readers[input];
    }
    for (const NodeProto& node : graph_.node()) {
      const Names named = TensorsInSource(node);
      const bool renamed =
          std::any_of(named.begin(), named.end(), [&](auto& name) { return !Find(name); });
      for (const std::string& input : node.input()) {
        if (!parameters_.contains(input) || Find(input) == nullptr || readers[input] < 2) continue;
        if (renamed || IsOneValue(Find(input)->tensor)) return input;
      }
    }
    return "";
  }

  absl::Status CheckWhatIsLost() {
    Names missing, renamed;
    for (const std::string& name : parameters_) {
      if (Find(name) == nullptr) missing.push_back(name);
    }
    for (const std::string& name : updated_) {
      if (absl::EndsWith(name, "running_mean") && Find(name) == nullptr) {
        return Invalid("the exporter optimized away the batch normalization of ", Printable(name),
                       "; ", kAdvice);
      }
    }
    if (const std::string merged = MergedTensor(); !merged.empty() && !missing.empty()) {
      return Invalid("the exporter merged ", Printable(merged), " with equal tensors among ",
                     ListSome(missing), "; ", kAdvice);
    }
    for (const auto& [tensor, role] : initializers_) {
      if (role && (absl::StartsWith(tensor.name(), "onnx::") || IsFoldedParameter(tensor.name()))) {
        renamed.push_back(tensor.name());
      }
    }
    if (!renamed.empty()) {
      notes_.push_back(absl::StrCat("the exporter folded parameters into ", ListSome(renamed),
                                    ", which are trained and saved in their place, so the result "
                                    "may differ from the module's. To keep its own, ",
                                    kAdvice));
    }
    if (!missing.empty()) {
      notes_.push_back(absl::StrCat("the file lacks ", ListSome(missing),
                                    ", and so will a saved model. Unless they are unused or tied, "
                                    "the exporter has optimized them away; to train them, ",
                                    kAdvice));
    }
    return absl::OkStatus();
  }

  onnx::GraphProto& graph_;
  std::list<Initializer>& initializers_;
  Names& notes_;
  std::map<std::string, Initializer*> by_name_;
  // The module's names for the exporter's.
  std::map<std::string, std::string> targets_;
  std::set<std::string> parameters_, buffers_, updated_, restored_;
  std::map<std::string, Names> folded_from_;
};

}  // namespace

absl::Status RecoverWeights(onnx::ModelProto& model, Use use, std::list<Initializer>& initializers,
                            Names& notes) {
  return Recovery(model, initializers, notes).Run(IsFromPyTorch(model), use);
}

}  // namespace gradwire::onnx_io
