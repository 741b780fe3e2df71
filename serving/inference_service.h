#pragma once

#include "common/base/thread_pool.h"
#include "common/http/service.h"
#include "serving/metrics.h"

namespace gradwire {

// The endpoints of the Open Inference Protocol for one model, and /metrics.
class InferenceService : public http::Service {
 public:
  // `model` and `metrics` must outlive it. It scores up to `workers` requests at once.
  InferenceService(std::string name, const LiveModel& model, ServingMetrics& metrics, int workers)
      : name_(std::move(name)), model_(model), metrics_(metrics), workers_(workers) {}

  http::Response Answer(const http::Request& request) override;
  http::Response Refuse(int status, absl::string_view reason) override;
  size_t max_body_bytes() const override { return kMaxRequestBytes; }

 private:
  // A path below /v2/models/.
  struct ModelPath {
    absl::string_view name;
    std::optional<absl::string_view> version;
    // "", "/ready" or "/infer", if it is valid.
    absl::string_view action;
  };

  http::Response Route(const http::Request& request);
  http::Response RouteToModel(const http::Request& request, const ModelPath& path);
  http::Response Describe(const LiveModel::Status& model) const;
  // It runs on one of the workers.
  absl::StatusOr<http::Response> Infer(const http::Request& request, const ModelPath& path,
                                       double arrived);

  const std::string name_;
  const LiveModel& model_;
  ServingMetrics& metrics_;
  ThreadPool workers_;
};

}  // namespace gradwire
