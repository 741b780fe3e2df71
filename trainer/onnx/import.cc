#include <google/protobuf/text_format.h>

#include <algorithm>
#include <climits>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "common/base/file.h"
#include "common/base/report.h"
#include "trainer/onnx/converters.h"
#include "trainer/onnx/onnx.h"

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

  absl::StatusOr<v1::Program> Run(std::vector<std::string>& notes) {
    AddInitializers(notes);
    for (const onnx::ValueInfoProto& input : graph_.input()) {
      if (translator_.Knows(input.name()) || failed_.contains(input.name())) continue;
      Record(translator_.AddInput(input), "input", input.name());
    }
    for (const NodeProto& node : graph_.node()) AddNode(node);
    if (graph_.output().empty()) problems_.emplace_back("it has no output");
    if (problems_.size() == 1) return Invalid(problems_[0], Hint());
    if (!problems_.empty()) {
      return Invalid("it has ", problems_.size(), " problems:\n  ",
                     absl::StrJoin(problems_, "\n  "), Hint());
    }
    if (graph_.output_size() > 1) {
      notes.push_back(absl::StrCat("only the first of the ", graph_.output_size(), " outputs, '",
                                   Printable(graph_.output(0).name()), "', is used"));
    }
    return translator_.Finish(graph_.output(0).name());
  }

 private:
  std::string Hint() const {
    const auto about_batch = [](const std::string& p) {
      return absl::StrContains(p, "batch]") || absl::StrContains(p, "batch, ") ||
             absl::StrContains(p, "batch axis");
    };
    if (translator_.fixed_batch() == 0 ||
        std::none_of(problems_.begin(), problems_.end(), about_batch)) {
      return "";
    }
    return "\n  The file fixes its batch size; export it with a dynamic batch axis";
  }

  void Record(const absl::Status& status, absl::string_view kind, const std::string& name) {
    if (status.ok()) return;
    problems_.push_back(absl::StrCat(kind, " '", Printable(name), "': ", status.message()));
    failed_.insert(name);
  }

  void AddInitializers(std::vector<std::string>& notes) {
    if (!graph_.sparse_initializer().empty()) problems_.emplace_back("it has sparse initializers");
    std::list<Initializer> initializers;
    for (onnx::TensorProto& stored : *graph_.mutable_initializer()) {
      absl::StatusOr<v1::Constant> tensor = ReadTensor(stored, translator_.folder());
      Record(tensor.status(), "tensor", stored.name());
      std::string().swap(*stored.mutable_raw_data());
      if (!tensor.ok()) continue;
      tensor->set_name(stored.name());
      initializers.push_back({*std::move(tensor)});
    }
    const bool readable = problems_.empty();
    if (const absl::Status status = RecoverWeights(model_, use_, initializers, notes);
        !status.ok() && readable) {
      problems_.emplace_back(status.message());
    }
    for (Initializer& initializer : initializers) {
      const std::string name = initializer.tensor.name();
      Record(translator_.AddInitializer(std::move(initializer)), "tensor", name);
    }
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
  absl::Status Convert(const NodeProto& node) {
    const Converter* converter = ConverterOf(node);
    GW_RETURN_IF_ERROR(CheckForm(node, converter));
    for (const std::string& input : node.input()) {
      if (input.empty() || translator_.Knows(input)) continue;
      if (failed_.contains(input)) return absl::OkStatus();
      return Invalid("its input '", Printable(input), "' is ",
                     side_outputs_.contains(input)
                         ? "a mask, index or statistic, which is not supported"
                         : "no input, initializer or earlier node's output");
    }
    translator_.Begin(node);
    GW_ASSIGN_OR_RETURN(const std::string name, converter->convert(translator_));
    translator_.Bind(0, name);
    side_outputs_.insert(node.output().begin() + 1, node.output().end());
    return absl::OkStatus();
  }

  void AddNode(const NodeProto& node) {
    const std::string output = node.output().empty() ? "" : node.output(0);
    if (const absl::Status status = Convert(node); !status.ok()) {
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
  std::vector<std::string> problems_;
  // ONNX names.
  std::set<std::string> failed_, side_outputs_;
};

absl::Status ReadInterface(const onnx::ModelProto& model, v1::Program& program) {
  for (const onnx::StringStringEntryProto& entry : model.metadata_props()) {
    if (entry.key() != kInterfaceKey) continue;
    v1::Program interface;
    if (!google::protobuf::TextFormat::ParseFromString(entry.value(), &interface)) {
      return Invalid("its ", kInterfaceKey, " is damaged, or from a newer release");
    }
    program.set_loss(interface.loss());
    std::set<std::string> frozen;
    for (const v1::Parameter& saved : interface.parameters()) frozen.insert(saved.name());
    for (v1::Parameter& parameter : *program.mutable_parameters()) {
      if (frozen.contains(parameter.name())) parameter.set_role(v1::Parameter::FROZEN);
    }
    for (v1::Input& input : *program.mutable_inputs()) {
      for (const v1::Input& saved : interface.inputs()) {
        if (saved.name() != input.name()) continue;
        input.set_pixels(saved.pixels());
        *input.mutable_vocabulary() = saved.vocabulary();
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Program> Import(std::string bytes, const std::filesystem::path& folder, Use use,
                                   std::vector<std::string>& notes) {
  if (absl::StartsWith(bytes, "PK")) {
    return Invalid("it is a zip file, as torch.save writes; use torch.onnx.export");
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
  GW_ASSIGN_OR_RETURN(v1::Program program, Importer(model, opset, folder, use).Run(notes));
  GW_RETURN_IF_ERROR(ReadInterface(model, program));
  return program;
}

}  // namespace
}  // namespace onnx_io

absl::StatusOr<v1::Program> ImportOnnx(const std::string& path, std::vector<std::string>& notes,
                                       Use use) {
  GW_ASSIGN_OR_RETURN(std::string bytes, ReadFile(path, INT_MAX));
  absl::StatusOr<v1::Program> program =
      onnx_io::Import(std::move(bytes), std::filesystem::path(path).parent_path(), use, notes);
  if (!program.ok()) return Annotate(program.status(), path);
  return program;
}

}  // namespace gradwire
