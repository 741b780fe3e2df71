// PyTorch's exporters optimize for inference: they merge equal tensors, transpose weights and drop
// biases of 0. What they leave enough of a trace of is undone here.

#pragma once

#include <list>
#include <optional>

#include "trainer/onnx/metadata.h"
#include "trainer/onnx/onnx.h"

namespace gradwire::onnx_io {

struct Initializer {
  v1::Constant tensor;
  // None for a constant.
  std::optional<v1::Parameter::Role> role;
};

// Gives the initializers of a file from PyTorch the module's names and shapes, and changes the
// nodes to match.
absl::Status RecoverWeights(onnx::GraphProto& graph, const TorchSignature& signature,
                            std::list<Initializer>& initializers);

// "fc.weight" for "fc.bias"; empty if `name` does not end in `from`.
std::string Sibling(absl::string_view name, absl::string_view from, absl::string_view to);

// Whether all its elements are equal.
bool IsOneValue(const v1::Constant& tensor);

}  // namespace gradwire::onnx_io
