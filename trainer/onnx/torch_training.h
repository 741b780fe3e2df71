// What a file from PyTorch's newer exporter needs in order to train as its module would.

#pragma once

#include "trainer/onnx/weights.h"

namespace gradwire::onnx_io {

// Fails if the exporter's optimizer has merged, folded or dropped what training needs, or if the
// module keeps other state than running statistics.
absl::Status CheckNothingIsLost(const onnx::GraphProto& graph, const TorchSignature& signature,
                                const std::list<Initializer>& initializers);

// Adds a training node wherever the module's source has `detach` or a `padding_idx`.
absl::Status RestoreDetaches(onnx::GraphProto& graph);

}  // namespace gradwire::onnx_io
