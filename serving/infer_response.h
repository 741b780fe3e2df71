// Writes a model's outputs as the Open Inference Protocol has them.

#pragma once

#include "common/http/service.h"
#include "serving/signature.h"

namespace gradwire {

// The outputs are named as the columns of `gradwire predict` are.
std::vector<ModelSignature::Tensor> OutputsOf(const ModelSignature& signature);

struct Scored {
  absl::string_view model_name;
  uint64_t step = 0;
  // The model's own outputs, row after row.
  absl::Span<const float> outputs;
};

// The response with the outputs that the request asks for.
absl::StatusOr<http::Response> WriteInferResponse(const InferRequest& request,
                                                  const ModelSignature& signature,
                                                  const Scored& scored);

// Bytes that are not UTF-8 are replaced.
std::string JsonText(const nlohmann::json& value);

}  // namespace gradwire
