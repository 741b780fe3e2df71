#include "common/transport/public_methods.h"

#include "proto/internal/health.pb.h"

namespace gradwire {
namespace {

constexpr char kHealthCheckMethod[] = "/grpc.health.v1.Health/Check";
constexpr char kHealthWatchMethod[] = "/grpc.health.v1.Health/Watch";

}  // namespace

void PublicMethods::Add(const std::string& method, std::function<std::string()> respond) {
  added_methods_[method] = std::move(respond);
}

bool PublicMethods::Has(const std::string& method) const {
  return method == kHealthCheckMethod || method == kHealthWatchMethod ||
         added_methods_.contains(method);
}

PublicMethods::Reply PublicMethods::Call(const std::string& method,
                                         const std::string& request) const {
  if (const auto added = added_methods_.find(method); added != added_methods_.end())
    return {added->second(), absl::OkStatus()};

  health::HealthCheckRequest check;
  if (!check.ParseFromString(request))
    return {.status = Invalid("malformed message: it is not a HealthCheckRequest")};
  const bool known = healthy_services_.contains(check.service());
  health::HealthCheckResponse response;
  response.set_status(known ? health::HealthCheckResponse::SERVING
                            : health::HealthCheckResponse::SERVICE_UNKNOWN);
  // A watch hears of every change, and there is none while the server runs.
  if (method == kHealthWatchMethod) return {response.SerializeAsString()};
  if (!known) return {.status = absl::NotFoundError("no such service")};
  return {response.SerializeAsString(), absl::OkStatus()};
}

}  // namespace gradwire
