// float32 tensors in the safetensors format.

#pragma once

#include <map>
#include <string>

#include "absl/types/span.h"
#include "common/tensor/shape.h"

namespace gradwire {

struct TensorView {
  Shape shape;
  absl::Span<const float> values;
};

struct Tensor {
  Shape shape;
  std::vector<float> values;
};

using Metadata = std::map<std::string, std::string>;

// Atomic and durable. The bytes depend on nothing but the arguments.
absl::Status WriteSafetensors(const std::string& path,
                              const std::map<std::string, TensorView>& tensors,
                              const Metadata& metadata = {});

// Floats of other widths are converted. Integer tensors, such as step counters, are left out.
absl::StatusOr<std::map<std::string, Tensor>> ReadSafetensors(const std::string& path,
                                                              Metadata* metadata = nullptr);

}  // namespace gradwire
