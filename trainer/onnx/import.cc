#include <algorithm>
#include <climits>
#include <fstream>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "common/base/file.h"
#include "common/base/machine.h"
#include "common/base/report.h"
#include "trainer/onnx/converters.h"
#include "trainer/onnx/onnx.h"
#include "trainer/onnx/roles.h"
#include "trainer/onnx/torch_training.h"

namespace gradwire {
namespace onnx_io {
namespace {

using onnx::AttributeProto;
using onnx::NodeProto;

bool IsStandard(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

const Converter* ConverterOf(const NodeProto& node) {
  for (const auto converters : {LayerConverters(), TensorConverters()}) {
    for (const Converter& converter : converters) {
      if (IsStandard(node.domain()) && converter.op_type == node.op_type()) return &converter;
    }
  }
  return nullptr;
}

bool Honours(const Converter& converter, const AttributeProto& attribute) {
  // By AttributeProto::AttributeType.
  constexpr absl::string_view kTypes = "?fist?FI";
  const size_t type = attribute.type();
  return type < kTypes.size() &&
         absl::StrContains(absl::StrCat(" ", converter.attributes, " "),
                           absl::StrCat(" ", attribute.name(), ":", kTypes.substr(type, 1), " "));
}

// Goes on past whatever it cannot take, so that one error can list it all.
class Importer {
 public:
  Importer(onnx::ModelProto& model, int64_t opset, const std::filesystem::path& folder, Use use)
      : model_(model),
        graph_(*model.mutable_graph()),
        use_(use),
        translator_(opset, folder, use == Use::kTraining && IsFromPyTorch(model)) {}

  absl::StatusOr<ImportedModel> Run(std::vector<std::string>& notes) {
    GW_ASSIGN_OR_RETURN(interface_, ReadInterface(model_));
    GW_RETURN_IF_ERROR(AddInitializers());
    for (const onnx::ValueInfoProto& input : graph_.input()) {
      if (translator_.Knows(input.name()) || failed_.contains(input.name())) continue;
      Record(translator_.AddInput(input), "input", input.name());
    }
    for (NodeProto& node : *graph_.mutable_node()) {
      AddNode(node);
      GW_RETURN_IF_ERROR(translator_.CheckSize());
    }
    if (graph_.output().empty()) problems_.emplace_back("it has no output");
    if (problems_.size() == 1) return Invalid(problems_[0], Hint());
    if (!problems_.empty()) {
      return Invalid("it has ", problems_.size(), " problems:\n  ",
                     absl::StrJoin(problems_, "\n  "), Hint());
    }
    GW_ASSIGN_OR_RETURN(v1::Program program, translator_.Finish(graph_.output(0).name()));
    if (graph_.output_size() > 1) {
      notes.push_back(absl::StrCat("only the first of the ", graph_.output_size(), " outputs, '",
                                   Printable(graph_.output(0).name()), "', is used"));
      DoubtUnreached(program);
    }
    ApplyInterface(program);
    return ImportedModel{std::move(program), std::move(doubts_)};
  }

 private:
  // Parameters that the first output does not need suggest that another was meant.
  void DoubtUnreached(const v1::Program& program) {
    std::set<std::string> reached;
    for (const v1::Node& node : program.nodes())
      reached.insert(node.inputs().begin(), node.inputs().end());
    for (const v1::Parameter& parameter : program.parameters()) {
      if (parameter.role() != v1::Parameter::TRAINED || reached.contains(parameter.name()))
        continue;
      doubts_.push_back(
          {parameter.name(), "may stay untrained, since only the first output gets a loss"});
    }
  }

  void ApplyInterface(v1::Program& program) const {
    program.set_loss(interface_.loss());
    program.set_format(interface_.format());
    if (interface_.has_data_layout()) *program.mutable_data_layout() = interface_.data_layout();
    for (v1::Input& input : *program.mutable_inputs()) {
      for (const v1::Input& saved : interface_.inputs()) {
        if (saved.name() != input.name()) continue;
        input.set_pixels(saved.pixels());
        input.set_transform(saved.transform());
        *input.mutable_vocabulary() = saved.vocabulary();
      }
    }
  }

  std::string Hint() const {
    const auto about_batch = [](const std::string& p) {
      return absl::StrContains(p, "batch]") || absl::StrContains(p, "batch, ") ||
             absl::StrContains(p, "batch axis");
    };
    if (translator_.fixed_batch() != 0 && std::ranges::any_of(problems_, about_batch))
      return "\n  The file fixes its batch size; export it with a dynamic batch axis";
    if (!any_node_refused_) return "";
    return "\n  A PyTorch script can train any module on the pservers, with "
           "gradwire.torch.DistributedOptimizer; see docs/pytorch.md";
  }

  void Record(const absl::Status& status, absl::string_view kind, const std::string& name) {
    if (status.ok()) return;
    problems_.push_back(absl::StrCat(kind, " '", Printable(name), "': ", status.message()));
    failed_.insert(name);
  }

  // Also changes the nodes to match the module that the file came from.
  absl::Status PrepareForUse(std::list<Initializer>& initializers) {
    const TorchSignature signature = TorchSignature::Of(model_);
    if (IsFromPyTorch(model_)) GW_RETURN_IF_ERROR(RecoverWeights(graph_, signature, initializers));
    GW_ASSIGN_OR_RETURN(doubts_, AssignRoles(model_, signature, interface_, use_, initializers));
    if (use_ != Use::kTraining || signature.empty()) return absl::OkStatus();
    GW_RETURN_IF_ERROR(CheckNothingIsLost(graph_, signature, initializers));
    return RestoreDetaches(graph_);
  }

  absl::Status AddInitializers() {
    if (!graph_.sparse_initializer().empty()) problems_.emplace_back("it has sparse initializers");
    std::list<Initializer> initializers;
    uint64_t bytes = 0;
    for (onnx::TensorProto& stored : *graph_.mutable_initializer()) {
      absl::StatusOr<v1::Constant> tensor = ReadTensor(stored, translator_.folder());
      Record(tensor.status(), "tensor", stored.name());
      std::string().swap(*stored.mutable_raw_data());
      if (!tensor.ok()) continue;
      // Any number of tensors may name the same external data.
      if ((bytes += tensor->SpaceUsedLong()) > UsableMemoryBytes() / 2)
        return Exhausted("its tensors do not fit in memory");
      tensor->set_name(stored.name());
      initializers.push_back({*std::move(tensor)});
    }
    const bool readable = problems_.empty();
    if (const absl::Status status = PrepareForUse(initializers); !status.ok() && readable)
      problems_.emplace_back(status.message());
    for (Initializer& initializer : initializers) {
      const std::string name = initializer.tensor.name();
      Record(translator_.AddInitializer(std::move(initializer)), "tensor", name);
    }
    return absl::OkStatus();
  }

  // What can be said of a node without its inputs.
  static absl::Status CheckForm(const NodeProto& node, const Converter* converter) {
    if (converter == nullptr) return Invalid("the operator is not supported");
    std::vector<std::string> unknown;
    for (const AttributeProto& attribute : node.attribute()) {
      if (!Honours(*converter, attribute)) unknown.push_back(attribute.name());
      if (attribute.name() == "kernel_shape" && attribute.ints_size() > 2) {
        return Invalid("only 1 or 2 spatial axes are supported");
      }
      if (attribute.name() == "mode" && attribute.s() != "constant") {
        return Invalid("mode=", Printable(attribute.s()), " is not supported");
      }
    }
    if (!unknown.empty()) return Invalid("the attribute ", ListSome(unknown), " is not supported");
    if (node.input_size() > converter->max_inputs) return Invalid("it has too many inputs");
    if (node.output().empty() || node.output(0).empty()) return Invalid("it has no output");
    return absl::OkStatus();
  }

  // An input that has failed is no further problem.
  absl::Status Convert(NodeProto& node) {
    const Converter* converter = ConverterOf(node);
    GW_RETURN_IF_ERROR(CheckForm(node, converter));
    const std::optional<v1::Node> training =
        use_ == Use::kTraining ? TrainingNodeOf(node) : std::nullopt;
    if (training) *node.mutable_input() = training->inputs();
    for (const std::string& input : node.input()) {
      if (input.empty() || translator_.Knows(input)) continue;
      if (failed_.contains(input)) return absl::OkStatus();
      return Invalid("its input '", Printable(input), "' is ",
                     side_outputs_.contains(input)
                         ? "a mask, index or statistic, which is not supported"
                         : "no input, initializer or earlier node's output");
    }
    translator_.Begin(node);
    GW_ASSIGN_OR_RETURN(const std::string name, training ? translator_.EmitInstead(*training)
                                                         : converter->convert(translator_));
    translator_.Bind(0, name);
    side_outputs_.insert(node.output().begin() + 1, node.output().end());
    return absl::OkStatus();
  }

  void AddNode(NodeProto& node) {
    const std::string output = node.output().empty() ? "" : node.output(0);
    if (const absl::Status status = Convert(node); !status.ok()) {
      any_node_refused_ = true;
      problems_.push_back(
          absl::StrCat("node '", Printable(node.name().empty() ? output : node.name()), "' (",
                       Printable(IsStandard(node.domain()) ? node.op_type()
                                                           : node.domain() + "." + node.op_type()),
                       "): ", status.message()));
    }
    if (!translator_.Knows(output)) failed_.insert(node.output().begin(), node.output().end());
  }

  onnx::ModelProto& model_;
  onnx::GraphProto& graph_;
  const Use use_;
  Translator translator_;
  v1::Program interface_;
  std::vector<Doubt> doubts_;
  std::vector<std::string> problems_;
  bool any_node_refused_ = false;
  // ONNX names.
  std::set<std::string> failed_, side_outputs_;
};

absl::StatusOr<ImportedModel> Import(std::string bytes, const std::filesystem::path& folder,
                                     Use use, std::vector<std::string>& notes) {
  if (absl::StartsWith(bytes, "PK")) {
    return Invalid("it is a zip file, as torch.save writes; ", kExportAdvice);
  }
  if (absl::StartsWith(bytes, "\x1f\x8b")) return Invalid("it is gzipped; unpack it");
  onnx::ModelProto model;
  if (!model.ParseFromString(std::exchange(bytes, {})) || !model.has_graph()) {
    return Invalid("it is not an ONNX model, or is cut short");
  }
  int64_t opset = 0;
  for (const onnx::OperatorSetIdProto& set : model.opset_import()) {
    if (IsStandard(set.domain())) opset = set.version();
  }
  if (opset < 1) return Invalid("it names no version of the standard operators");
  return Importer(model, opset, folder, use).Run(notes);
}

}  // namespace
}  // namespace onnx_io

absl::StatusOr<ImportedModel> ImportOnnx(const std::string& path, std::vector<std::string>& notes,
                                         Use use) {
  GW_ASSIGN_OR_RETURN(std::string bytes, ReadFile(path, INT_MAX));
  absl::StatusOr<ImportedModel> model =
      onnx_io::Import(std::move(bytes), std::filesystem::path(path).parent_path(), use, notes);
  if (!model.ok()) return Annotate(model.status(), path);
  return model;
}

std::vector<std::string> ExternalFilesOf(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  onnx::ModelProto model;
  if (!model.ParseFromIstream(&file)) return {};
  std::set<std::string> paths;
  const auto add = [&](const onnx::TensorProto& tensor) {
    for (const auto& entry : tensor.external_data()) {
      if (entry.key() == "location")
        paths.insert(std::filesystem::path(path).parent_path() / entry.value());
    }
  };
  std::ranges::for_each(model.graph().initializer(), add);
  for (const onnx::NodeProto& node : model.graph().node()) {
    for (const onnx::AttributeProto& attribute : node.attribute()) add(attribute.t());
  }
  return {paths.begin(), paths.end()};
}

}  // namespace gradwire
