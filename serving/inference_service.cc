#include "serving/inference_service.h"

#include <future>

#include "absl/strings/strip.h"
#include "common/base/clock.h"
#include "common/base/report.h"
#include "common/base/version.h"
#include "serving/infer_response.h"

namespace gradwire {
namespace {

using Json = nlohmann::json;

http::Response Reply(const Json& body, int status = 200) {
  return {status, "application/json", JsonText(body) + "\n"};
}

http::Response Error(int status, absl::string_view reason) {
  return Reply({{"error", std::string(reason)}}, status);
}

http::Response Error(const absl::Status& error) {
  return Error(absl::IsInvalidArgument(error) ? 400
               : absl::IsNotFound(error)      ? 404
               : absl::IsOutOfRange(error)    ? 413
               : absl::IsUnavailable(error)   ? 503
                                              : 500,
               error.message());
}

http::Response WrongMethod(const char* method) {
  http::Response response = Error(405, absl::StrCat("this path takes only ", method));
  response.headers.emplace_back("Allow", method);
  return response;
}

bool Gets(const http::Request& request) {
  return request.method == "GET" || request.method == "HEAD";
}

// Takes the text up to the next slash from the front of `path`.
absl::string_view TakeSegment(absl::string_view& path) {
  const absl::string_view segment = path.substr(0, path.find('/'));
  path.remove_prefix(segment.size());
  return segment;
}

absl::Status CheckVersion(std::optional<absl::string_view> version, uint64_t step) {
  if (!version || *version == absl::StrCat(step)) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat("the model's version is ", step, ", and not ",
                                          Printable(*version), "; give none to get the newest"));
}

Json AsJson(const std::vector<ModelSignature::Tensor>& tensors) {
  Json all = Json::array();
  for (const auto& [name, datatype, shape] : tensors)
    all.push_back({{"name", name}, {"datatype", datatype}, {"shape", shape}});
  return all;
}

}  // namespace

http::Response InferenceService::Answer(const http::Request& request) {
  http::Response response = Route(request);
  metrics_.CountResponse(response.status);
  return response;
}

http::Response InferenceService::Refuse(int status, absl::string_view reason) {
  metrics_.CountResponse(status);
  return Error(status, reason);
}

http::Response InferenceService::Route(const http::Request& request) {
  absl::string_view path = absl::StripSuffix(request.path, "/");
  if (absl::ConsumePrefix(&path, "/v2/models/")) {
    ModelPath parts{TakeSegment(path)};
    if (absl::ConsumePrefix(&path, "/versions/")) parts.version = TakeSegment(path);
    parts.action = path;
    return RouteToModel(request, parts);
  }
  const bool ready = model_.status().structure != nullptr;
  http::Response response;
  if (path == "/v2") {
    response = Reply({{"name", "gradwire"},
                      {"version", std::string(kVersion)},
                      {"extensions", Json::array({"binary_tensor_data"})}});
  } else if (path == "/v2/health/live") {
    response = Reply({{"live", true}});
  } else if (path == "/v2/health/ready") {
    response = Reply({{"ready", ready}}, ready ? 200 : 503);
  } else if (path == "/metrics") {
    response = {200, http::kPrometheusText, metrics_.AsText(model_.status())};
  } else {
    return Error(404, "there is no such path; the model is at /v2/models/" + name_);
  }
  return Gets(request) ? response : WrongMethod("GET");
}

http::Response InferenceService::RouteToModel(const http::Request& request, const ModelPath& path) {
  if (path.name != name_) {
    return Error(404, absl::StrCat("there is no model '", Printable(path.name),
                                   "'; this server has '", name_, "'"));
  }
  if (path.action == "/infer") {
    if (request.method != "POST") return WrongMethod("POST");
    const auto task = std::make_shared<std::packaged_task<absl::StatusOr<http::Response>()>>(
        [&, arrived = MonotonicSeconds()] { return Infer(request, path, arrived); });
    auto result = task->get_future();
    workers_.Schedule([task] { (*task)(); });
    absl::StatusOr<http::Response> response = result.get();
    return response.ok() ? *std::move(response) : Error(response.status());
  }
  if (!path.action.empty() && path.action != "/ready")
    return Error(404, "there is no such path; a model has /ready and /infer");
  if (!Gets(request)) return WrongMethod("GET");
  const LiveModel::Status model = model_.status();
  if (!model.structure) {
    return Reply({{"name", name_}, {"ready", false}, {"error", "the model has no checkpoint yet"}},
                 503);
  }
  if (const absl::Status known = CheckVersion(path.version, model.step); !known.ok())
    return Error(known);
  return path.action.empty() ? Describe(model) : Reply({{"name", name_}, {"ready", true}});
}

http::Response InferenceService::Describe(const LiveModel::Status& model) const {
  const ModelSignature& signature = model.structure->signature;
  return Reply({{"name", name_},
                {"versions", Json::array({absl::StrCat(model.step)})},
                {"platform", "gradwire"},
                {"inputs", AsJson(signature.Inputs())},
                {"outputs", AsJson(OutputsOf(signature))}});
}

absl::StatusOr<http::Response> InferenceService::Infer(const http::Request& request,
                                                       const ModelPath& path, double arrived) {
  std::optional<absl::string_view> json_bytes;
  for (const auto& [name, value] : request.headers) {
    if (name == "inference-header-content-length") json_bytes = value;
  }
  GW_ASSIGN_OR_RETURN(const InferRequest parsed, InferRequest::Parse(request.body, json_bytes));
  // The workers are this service's own, so their scorers never meet another model.
  thread_local LiveModel::Scorer scorer;
  GW_ASSIGN_OR_RETURN(const LiveModel::Scores scores, model_.Score(parsed, scorer));
  GW_RETURN_IF_ERROR(CheckVersion(path.version, scores.step));
  GW_ASSIGN_OR_RETURN(http::Response response,
                      WriteInferResponse(parsed, scores.structure->signature,
                                         {name_, scores.step, scores.outputs}));
  metrics_.CountInference(parsed.inputs[0].shape[0], MonotonicSeconds() - arrived);
  return response;
}

}  // namespace gradwire
