// What Gradwire and PyTorch record in an ONNX file beside its graph.

#pragma once

#include <map>
#include <optional>
#include <set>

#include "trainer/onnx/tensors.h"

namespace gradwire::onnx_io {

using Names = std::vector<std::string>;

// Of the file's metadata: a Program in text format that has only the inputs, the loss, the data's
// format and layout, and the roles of the parameters that are not trained by their gradient.
inline constexpr char kInterfaceKey[] = "gradwire.interface";
inline constexpr char kProducer[] = "gradwire";

// An empty program if the file has none.
absl::StatusOr<v1::Program> ReadInterface(const onnx::ModelProto& model);

// An Identity may stand for a node that matters only in training, such as Dropout or Detach. That
// node is kept in its doc string, and names its inputs as the file does.
void SetTrainingNode(const v1::Node& node, onnx::NodeProto& identity);
std::optional<v1::Node> TrainingNodeOf(const onnx::NodeProto& identity);

inline bool IsFromPyTorch(const onnx::ModelProto& model) {
  return model.producer_name() == "pytorch";
}

// The module's tensors, as PyTorch's newer exporter lists them. It is empty for any other file.
struct TorchSignature {
  static TorchSignature Of(const onnx::ModelProto& model);

  bool empty() const { return targets.empty(); }
  // The module's tensors that the node's line of source names, if the file still has that.
  Names TensorsIn(const onnx::NodeProto& node) const;

  // The module's names for the exporter's.
  std::map<std::string, std::string> targets;
  std::set<std::string> parameters, buffers, updated_buffers;
  // The exporter's names for the inputs, and for the outputs.
  std::set<std::string> inputs, outputs;
  // The values that the optimizer has computed an initializer from.
  std::map<std::string, Names> folded_from;
};

// The call of PyTorch's that a node was made from. It is empty if the file does not have it.
struct TorchCall {
  static TorchCall Of(const onnx::NodeProto& node);

  std::string result;
  // Such as "aten.embedding.default".
  std::string target;
  // The words of its arguments. A value's name begins with '%'.
  Names arguments;
  // The modules within which it was made, from the outermost.
  Names modules;
};

}  // namespace gradwire::onnx_io
