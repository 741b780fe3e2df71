#include "tools/status/exporter.h"

#include <httplib.h>

#include "common/base/report.h"

namespace gradwire {
namespace {

using Handling = httplib::Server::HandlerResponse;

std::unique_ptr<httplib::Server> NewServer(const Access& access) {
  if (!access.has_tls()) return std::make_unique<httplib::Server>();
  const AccessOptions& files = access.options;
  return std::make_unique<httplib::SSLServer>(files.tls_cert.c_str(), files.tls_key.c_str(),
                                              files.tls_ca.c_str());
}

}  // namespace

absl::Status ServeMetrics(Endpoint endpoint, const Access& access,
                          const std::function<std::string()>& metrics) {
  GW_RETURN_IF_ERROR(access.CheckListen(endpoint));
  // The library does not say why it could not bind.
  GW_ASSIGN_OR_RETURN(const PortReservation reservation, ReservePort(endpoint));
  endpoint.port = reservation.port;
  const std::unique_ptr<httplib::Server> server = NewServer(access);
  // In place of SO_REUSEPORT, which would let another process share the port.
  server->set_socket_options([](int socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  // Each connection holds a thread.
  server->set_keep_alive_max_count(1);
  // Before any body is read.
  server->set_pre_routing_handler(
      [&](const httplib::Request& request, httplib::Response& response) {
        if (const absl::Status status = access.Admit(request.get_header_value("Authorization"));
            !status.ok()) {
          response.status = 401;
          response.set_content(absl::StrCat(status.message(), "\n"), "text/plain");
        } else if (request.method != "GET" || request.path != "/metrics") {
          response.status = 404;
        } else {
          response.set_content(metrics(), "text/plain; version=0.0.4; charset=utf-8");
        }
        return Handling::Handled;
      });
  if (server->is_valid() && server->bind_to_port(endpoint.host, endpoint.port)) {
    Print(absl::StrCat("serving ", access.has_tls() ? "https://" : "http://", endpoint.ToString(),
                       "/metrics"));
    server->listen_after_bind();
  }
  return Refused("cannot listen on ", endpoint.ToString());
}

}  // namespace gradwire
