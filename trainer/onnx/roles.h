// Decides which of a file's initializers are trained.

#pragma once

#include "trainer/onnx/weights.h"

namespace gradwire::onnx_io {

// Sets each initializer's role, and returns those that the file leaves open. PyTorch's newer
// exporter and Gradwire record the roles. In any other file only a layer's weight and bias are
// surely parameters.
absl::StatusOr<std::vector<Doubt>> AssignRoles(const onnx::ModelProto& model,
                                               const TorchSignature& signature,
                                               const v1::Program& interface, Use use,
                                               std::list<Initializer>& initializers);

}  // namespace gradwire::onnx_io
