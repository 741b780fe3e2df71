#include "serving/infer_response.h"

#include <cmath>

#include "absl/strings/str_join.h"
#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/job/job_spec.h"

namespace gradwire {
namespace {

constexpr char kProbability[] = "probability", kOutput[] = "output", kClass[] = "class";

std::vector<float> ValuesOf(const std::string& name, const ModelSignature& signature,
                            absl::Span<const float> outputs) {
  const SampleSpec& spec = signature.spec();
  std::vector<float> values;
  if (name != kClass) {
    values.assign(outputs.begin(), outputs.end());
    if (name == kProbability) ToProbabilities(spec, absl::MakeSpan(values));
    return values;
  }
  const auto& labels = signature.layout().class_labels();
  for (; !outputs.empty(); outputs.remove_prefix(spec.outputs)) {
    const int64_t index = ClassOf(outputs.first(spec.outputs));
    values.push_back(index < labels.size() ? labels[index] : index);
  }
  return values;
}

// JSON has no word for a number that is not finite.
void AppendNumber(std::string* text, float value) {
  *text += std::isfinite(value) ? FormatFloat(value) : "null";
}

}  // namespace

std::vector<ModelSignature::Tensor> OutputsOf(const ModelSignature& signature) {
  const SampleSpec& spec = signature.spec();
  std::vector<ModelSignature::Tensor> tensors;
  if (spec.label != SampleSpec::kNumbers)
    tensors.push_back({kProbability, "FP32", {-1, spec.outputs}});
  tensors.push_back({kOutput, "FP32", {-1, spec.outputs}});
  if (HasClasses(spec)) tensors.push_back({kClass, "FP32", {-1, 1}});
  return tensors;
}

std::string JsonText(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

absl::StatusOr<http::Response> WriteInferResponse(const InferRequest& request,
                                                  const ModelSignature& signature,
                                                  const Scored& scored) {
  std::vector<ModelSignature::Tensor> unsent = OutputsOf(signature);
  std::vector<InferRequest::Output> wanted = request.outputs;
  for (size_t i = 0; request.outputs.empty() && i < unsent.size(); ++i)
    wanted.push_back({unsent[i].name, request.binary_outputs});
  std::string text = absl::StrCat(R"({"model_name":)", JsonText(std::string(scored.model_name)),
                                  R"(,"model_version":")", scored.step, "\",");
  if (request.id) absl::StrAppend(&text, R"("id":)", JsonText(*request.id), ",");
  text += R"("outputs":[)";
  std::string binary;
  for (const auto& [name, is_binary] : wanted) {
    const auto tensor = std::ranges::find(unsent, name, &ModelSignature::Tensor::name);
    if (tensor == unsent.end())
      return Invalid("the model has no output '", Printable(name), "', or it is asked for twice");
    const std::vector<float> values = ValuesOf(name, signature, scored.outputs);
    absl::StrAppend(&text, R"({"name":")", name, R"(","datatype":"FP32","shape":[)",
                    values.size() / tensor->shape[1], ",", tensor->shape[1], "],");
    unsent.erase(tensor);
    if (is_binary) {
      const absl::string_view bytes = AsBytes(absl::MakeSpan(values));
      absl::StrAppend(&text, R"("parameters":{"binary_data_size":)", bytes.size(), "}},");
      absl::StrAppend(&binary, bytes);
    } else {
      absl::StrAppend(&text, R"("data":[)", absl::StrJoin(values, ",", AppendNumber), "]},");
    }
  }
  text.back() = ']';
  text += '}';
  if (std::ranges::none_of(wanted, &InferRequest::Output::binary))
    return http::Response{200, "application/json", text + "\n"};
  return http::Response{200,
                        "application/octet-stream",
                        text + binary,
                        {{"Inference-Header-Content-Length", absl::StrCat(text.size())}}};
}

}  // namespace gradwire
