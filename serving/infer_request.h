// Reads the body of an inference request, as the Open Inference Protocol and its extension for
// binary tensors define it.

#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "common/tensor/shape.h"

namespace gradwire {

// The limits of one request.
inline constexpr size_t kMaxRequestBytes = 16'000'000;
inline constexpr int64_t kMaxRequestRows = 16'384;
inline constexpr int64_t kMaxRequestValues = 4'000'000;

struct InputTensor {
  std::string name;
  // The first axis counts the rows.
  Shape shape;
  // Its numbers have float32's digits or fewer.
  bool is_float32 = false;
  // In row-major order. Each is a string, a number, a bool or null.
  std::vector<nlohmann::json> values;

  int64_t row_size() const { return ElementCount({shape.begin() + 1, shape.end()}); }
};

struct InferRequest {
  struct Output {
    std::string name;
    bool binary = false;
  };

  // `json_bytes` is the header Inference-Header-Content-Length, after which binary tensors follow.
  // An error is OUT_OF_RANGE if the request is past a limit, and otherwise INVALID_ARGUMENT.
  static absl::StatusOr<InferRequest> Parse(absl::string_view body,
                                            std::optional<absl::string_view> json_bytes);

  std::optional<std::string> id;
  // There is at least one.
  std::vector<InputTensor> inputs;
  // With none, the response has all outputs, and `binary_outputs` says how.
  std::vector<Output> outputs;
  bool binary_outputs = false;
};

}  // namespace gradwire
