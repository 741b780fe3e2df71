// Which of a file's initializers are trained, and under which names. PyTorch's exporters optimize
// for inference: they merge equal tensors, transpose weights and drop biases of 0. What they leave
// enough of a trace of is undone here.

#pragma once

#include <list>
#include <optional>

#include "trainer/onnx/onnx.h"
#include "trainer/onnx/tensors.h"

namespace gradwire::onnx_io {

struct Initializer {
  v1::Constant tensor;
  // None for a constant.
  std::optional<v1::Parameter::Role> role;
};

inline bool IsFromPyTorch(const onnx::ModelProto& model) {
  return model.producer_name() == "pytorch";
}

// Sets the roles, and may change both the initializers and the nodes. An error means that training
// the file would not be training the model that it came from.
absl::Status RecoverWeights(onnx::ModelProto& model, Use use, std::list<Initializer>& initializers,
                            std::vector<std::string>& notes);

}  // namespace gradwire::onnx_io
