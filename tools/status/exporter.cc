#include "tools/status/exporter.h"

#include "common/base/report.h"
#include "common/http/server.h"

namespace gradwire {
namespace {

class Exporter : public http::Service {
 public:
  explicit Exporter(std::function<std::string()> metrics) : metrics_(std::move(metrics)) {}

  http::Response Answer(const http::Request& request) override {
    if (request.method != "GET" || request.path != "/metrics") return {404};
    return {200, http::kPrometheusText, metrics_()};
  }
  http::Response Refuse(int status, absl::string_view reason) override {
    return {status, "text/plain", absl::StrCat(reason, "\n")};
  }
  size_t max_body_bytes() const override { return 0; }

 private:
  const std::function<std::string()> metrics_;
};

}  // namespace

absl::Status ServeMetrics(const Endpoint& endpoint, const Access& access,
                          const std::function<std::string()>& metrics) {
  GW_ASSIGN_OR_RETURN(http::Server server, http::Server::Listen(endpoint, access));
  Print(absl::StrCat("serving ", server.Url(), "/metrics"));
  Exporter exporter(metrics);
  return server.Serve(exporter, [] { return false; });
}

}  // namespace gradwire
