#include "trainer/onnx/metadata.h"

#include <google/protobuf/text_format.h>
#include <google/protobuf/unknown_field_set.h>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace gradwire::onnx_io {
namespace {

using google::protobuf::TextFormat;

constexpr char kTrainingPrefix[] = "gradwire.training: ";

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

absl::string_view Between(absl::string_view text, absl::string_view begin, absl::string_view end) {
  const size_t at = text.find(begin);
  if (at == text.npos) return "";
  text.remove_prefix(at + begin.size());
  return text.substr(0, text.find(end));
}

}  // namespace

absl::StatusOr<v1::Program> ReadInterface(const onnx::ModelProto& model) {
  v1::Program interface;
  for (const onnx::StringStringEntryProto& entry : model.metadata_props()) {
    if (entry.key() == kInterfaceKey && !TextFormat::ParseFromString(entry.value(), &interface))
      return Invalid("its ", kInterfaceKey, " is damaged, or from a newer release");
  }
  return interface;
}

void SetTrainingNode(const v1::Node& node, onnx::NodeProto& identity) {
  std::string text;
  TextFormat::PrintToString(node, &text);
  identity.set_doc_string(kTrainingPrefix + text);
}

std::optional<v1::Node> TrainingNodeOf(const onnx::NodeProto& identity) {
  absl::string_view text = identity.doc_string();
  v1::Node node;
  if (identity.op_type() != "Identity" || !absl::ConsumePrefix(&text, kTrainingPrefix) ||
      !TextFormat::ParseFromString(std::string(text), &node)) {
    return std::nullopt;
  }
  return node;
}

// A line of the signature reads "p_fc_bias: PARAMETER target='fc.bias'".
TorchSignature TorchSignature::Of(const onnx::ModelProto& model) {
  TorchSignature signature;
  if (!IsFromPyTorch(model)) return signature;
  const std::string text =
      Metadata(model.graph(), kGraphMetadata, "pkg.torch.export.ExportedProgram.graph_signature");
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const Names words = absl::StrSplit(line, absl::ByAnyChar(": "), absl::SkipEmpty());
    if (words.size() < 2) continue;
    const std::string& kind = words[1];
    if (kind == "USER_OUTPUT") signature.outputs.insert(words[0]);
    if (kind == "USER_INPUT" || kind == "CONSTANT_TENSOR") signature.inputs.insert(words[0]);
    const Names target = Quoted(std::string(line));
    if (target.empty()) continue;
    if (kind == "PARAMETER") signature.parameters.insert(target[0]);
    if (kind == "BUFFER" && !absl::EndsWith(line, "False")) signature.buffers.insert(target[0]);
    if (kind == "BUFFER_MUTATION") signature.updated_buffers.insert(target[0]);
    if (kind == "PARAMETER" || kind == "BUFFER") signature.targets[words[0]] = target[0];
  }
  for (const onnx::ValueInfoProto& value : model.graph().value_info()) {
    for (const std::string& source :
         Quoted(Metadata(value, kValueMetadata, "pkg.onnxscript.optimizer.folded_from"))) {
      signature.folded_from[value.name()].push_back(source);
    }
  }
  return signature;
}

Names TorchSignature::TensorsIn(const onnx::NodeProto& node) const {
  Names named;
  for (const std::string& word : TorchCall::Of(node).arguments) {
    const auto target = targets.find(word.substr(1));
    if (word[0] == '%' && target != targets.end()) named.push_back(target->second);
  }
  return named;
}

// The source reads "%y : [num_users=1] = call_function[target=torch.ops.aten.add.Tensor](args =
// (%a, %b), kwargs = {})".
TorchCall TorchCall::Of(const onnx::NodeProto& node) {
  const std::string source = Metadata(node, kNodeMetadata, "pkg.torch.onnx.fx_node");
  return {std::string(Between(source, "%", " ")),
          std::string(Between(source, "[target=torch.ops.", "]")),
          absl::StrSplit(Between(source, "(args = (", "), kwargs"), absl::ByAnyChar("[](), "),
                         absl::SkipEmpty()),
          Quoted(Metadata(node, kNodeMetadata, "pkg.torch.onnx.name_scopes"))};
}

}  // namespace gradwire::onnx_io
