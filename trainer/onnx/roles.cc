#include "trainer/onnx/roles.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "common/base/report.h"

namespace gradwire::onnx_io {
namespace {

using onnx::NodeProto;

bool IsOneOf(const std::string& op_type, std::initializer_list<const char*> types) {
  return std::ranges::count(types, op_type) > 0;
}

bool UsesBatchStatistics(const NodeProto& batch_norm) {
  for (const onnx::AttributeProto& attribute : batch_norm.attribute()) {
    if (attribute.name() == "training_mode") return attribute.i() != 0;
  }
  return batch_norm.output_size() > 1;
}

// As PyTorch's own layers name their parameters.
bool HasParameterName(const std::string& name) {
  const std::string leaf = name.substr(name.find_last_of("._") + 1);
  return leaf == "weight" || leaf == "bias";
}

// Whether one row is all zeros and no other is, as padding_idx leaves a new embedding.
bool HasPaddingRow(const v1::Constant& table) {
  if (table.shape_size() != 2 || table.shape(0) < 3 || table.shape(1) < 2) return false;
  int64_t zero_rows = 0;
  for (auto row = table.floats().begin(); row != table.floats().end(); row += table.shape(1))
    zero_rows += std::all_of(row, row + table.shape(1), [](float value) { return value == 0; });
  return zero_rows == 1;
}

// How the nodes use an initializer.
struct Uses {
  bool as_weight = false;
  bool as_embedding = false;
  // As anything else that gets a gradient.
  bool as_operand = false;
};

std::map<std::string, Uses> FindUses(const onnx::GraphProto& graph,
                                     const std::map<std::string, Initializer*>& initializers) {
  // The initializer that each value is a mere rearrangement of.
  std::map<std::string, const Initializer*> sources(initializers.begin(), initializers.end());
  std::set<std::string> layer_outputs;
  std::map<std::string, Uses> uses;
  for (const NodeProto& node : graph.node()) {
    const std::string& op = node.op_type();
    for (int i = 0; i < node.input_size() && node.output_size() > 0; ++i) {
      const auto source = sources.find(node.input(i));
      if (source == sources.end()) continue;
      if (IsOneOf(op, {"Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze"})) {
        if (i == 0) sources[node.output(0)] = source->second;
        continue;
      }
      const v1::Constant& tensor = source->second->tensor;
      const bool is_vector =
          tensor.shape_size() > 0 && std::ranges::count(tensor.shape(), tensor.floats_size()) > 0;
      const bool bias = op == "Add" && is_vector && node.input_size() == 2 &&
                        layer_outputs.contains(node.input(1 - i));
      const bool product = IsOneOf(op, {"Gemm", "MatMul"}) || (op == "Conv" && i > 0);
      const bool setting = tensor.floats_size() == 1 &&
                           IsOneOf(op, {"Clip", "Pow", "Max", "Min", "Dropout", "Pad", "Range"}) &&
                           (i > 0 || IsOneOf(op, {"Max", "Min", "Range"}));
      Uses& use = uses[tensor.name()];
      use.as_embedding |= op == "Gather";
      if (product) layer_outputs.insert(node.output(0));
      if (product || bias || op == "Gather" || (absl::EndsWith(op, "Normalization") && i > 0)) {
        use.as_weight = true;
      } else {
        use.as_operand |= !setting;
      }
    }
  }
  return uses;
}

class RoleAssigner {
 public:
  RoleAssigner(const onnx::ModelProto& model, const TorchSignature& signature,
               const v1::Program& interface, std::list<Initializer>& initializers)
      : model_(model), signature_(signature) {
    for (Initializer& initializer : initializers) {
      if (!initializer.tensor.floats().empty()) floats_[initializer.tensor.name()] = &initializer;
    }
    for (const v1::Parameter& parameter : interface.parameters())
      recorded_[parameter.name()] = parameter.role();
  }

  absl::StatusOr<std::vector<Doubt>> Run(Use use) {
    std::map<std::string, Uses> uses = FindUses(model_.graph(), floats_);
    for (const auto& [name, initializer] : floats_) initializer->role = RoleOf(initializer->tensor);
    for (const NodeProto& node : model_.graph().node()) {
      if (node.op_type() == "BatchNormalization" && node.input_size() == 5)
        GW_RETURN_IF_ERROR(AssignStatistics(node, use));
    }
    for (const auto& [name, initializer] : floats_) {
      if (const auto found = recorded_.find(name);
          found != recorded_.end() && found->second == v1::Parameter::FROZEN) {
        initializer->role = v1::Parameter::FROZEN;
      }
      if (initializer->role == v1::Parameter::TRAINED && signature_.empty() &&
          model_.producer_name() != kProducer) {
        AddAnyDoubt(initializer->tensor, uses[name]);
      }
    }
    return doubts_;
  }

 private:
  std::optional<v1::Parameter::Role> RoleOf(const v1::Constant& tensor) const {
    const std::string& name = tensor.name();
    if (signature_.buffers.contains(name)) return v1::Parameter::FROZEN;
    if (signature_.empty() ? absl::StartsWith(name, "val_") && tensor.floats_size() == 1
                           : !signature_.parameters.contains(name)) {
      return std::nullopt;
    }
    return v1::Parameter::TRAINED;
  }

  absl::Status AssignStatistics(const NodeProto& node, Use use) {
    const auto recorded = recorded_.find(node.input(3));
    // The newer exporter writes training_mode=0 in either mode.
    const bool updates =
        use == Use::kTraining &&
        (UsesBatchStatistics(node) || signature_.updated_buffers.contains(node.input(3)) ||
         (recorded != recorded_.end() && recorded->second == v1::Parameter::STATISTIC));
    for (const std::string& name : {node.input(3), node.input(4)}) {
      const auto statistic = floats_.find(name);
      if (updates && statistic == floats_.end()) {
        return Invalid("node '", Printable(node.name()), "' (BatchNormalization): its running ",
                       "statistics must be initializers");
      }
      if (use == Use::kTraining && signature_.parameters.contains(name)) {
        return Invalid("the exporter merged running statistics with ", Printable(name), "; ",
                       kExportAdvice);
      }
      if (statistic == floats_.end()) continue;
      statistic->second->role = updates ? v1::Parameter::STATISTIC : v1::Parameter::FROZEN;
      // Most exporters write a model for inference, whichever mode it is in.
      if (!updates && signature_.empty() && recorded == recorded_.end())
        doubts_.push_back({name, "statistics follow the batches", v1::Parameter::STATISTIC});
    }
    return absl::OkStatus();
  }

  void AddAnyDoubt(const v1::Constant& tensor, const Uses& uses) {
    const std::string& name = tensor.name();
    const bool torch = IsFromPyTorch(model_);
    if (torch ? HasParameterName(name) : uses.as_weight || !uses.as_operand) {
      if (torch && uses.as_embedding && HasPaddingRow(tensor))
        doubts_.push_back({name, "embeddings have a padding_idx at their row of zeros"});
      return;
    }
    // An optimizer turns Constant nodes into initializers.
    const bool constant = torch ? absl::StrContains(name, "/Constant_") : tensor.shape().empty();
    doubts_.push_back({.tensor = name,
                       .question = absl::StartsWith(name, "onnx::")
                                       ? "are the module's parameters, or were computed from them"
                                       : "are parameters, or constants and buffers",
                       .likely_fixed = constant});
  }

  const onnx::ModelProto& model_;
  const TorchSignature& signature_;
  std::map<std::string, Initializer*> floats_;
  // The roles that Gradwire's metadata gives.
  std::map<std::string, v1::Parameter::Role> recorded_;
  std::vector<Doubt> doubts_;
};

}  // namespace

absl::StatusOr<std::vector<Doubt>> AssignRoles(const onnx::ModelProto& model,
                                               const TorchSignature& signature,
                                               const v1::Program& interface, Use use,
                                               std::list<Initializer>& initializers) {
  return RoleAssigner(model, signature, interface, initializers).Run(use);
}

}  // namespace gradwire::onnx_io
