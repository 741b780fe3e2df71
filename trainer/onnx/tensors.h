#pragma once

#include <onnx/onnx_pb.h>

#include <filesystem>

#include "common/base/status.h"
#include "proto/program.pb.h"

namespace gradwire::onnx_io {

// Whether a tensor of this type becomes ids: integers and booleans do.
bool HoldsIds(int type);
// For a type that is neither that nor float32.
absl::Status UnsupportedType(int64_t type);

// One with no elements has neither floats nor ids. External data must lie within `folder`.
absl::StatusOr<v1::Constant> ReadTensor(const onnx::TensorProto& tensor,
                                        const std::filesystem::path& folder);

}  // namespace gradwire::onnx_io
