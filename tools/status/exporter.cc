#include "tools/status/exporter.h"

#include <httplib.h>

#include "common/base/report.h"

namespace gradwire {
namespace {

using Handling = httplib::Server::HandlerResponse;

absl::Status Admit(const Access& access, const httplib::Request& request, bool tls) {
  if (!tls) {
    const Endpoint peer{request.remote_addr, request.remote_port};
    GW_RETURN_IF_ERROR(access.CheckUnencrypted(
        peer, FindPeerUser({request.local_addr, request.local_port}, peer)));
  }
  return access.Admit(request.get_header_value("Authorization"), tls);
}

std::unique_ptr<httplib::Server> NewServer(const Access& access, bool tls) {
  if (!tls) return std::make_unique<httplib::Server>();
  return std::make_unique<httplib::SSLServer>(
      [&](SSL_CTX& context) { return DemandMutualTls(access.Identity(), &context); });
}

}  // namespace

absl::Status ServeMetrics(Endpoint endpoint, const Access& access,
                          const std::function<std::string()>& metrics) {
  GW_RETURN_IF_ERROR(access.CheckListen(endpoint));
  // The library does not say why it could not bind.
  GW_ASSIGN_OR_RETURN(const PortReservation reservation, ReservePort(endpoint));
  endpoint.port = reservation.port;
  const bool tls = access.has_tls() || (access.has_token() && ReachesBeyondLoopback(endpoint.host));
  const std::unique_ptr<httplib::Server> server = NewServer(access, tls);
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
        if (const absl::Status status = Admit(access, request, tls); !status.ok()) {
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
    Print(absl::StrCat("serving ", tls ? "https://" : "http://", endpoint.ToString(), "/metrics"));
    server->listen_after_bind();
  }
  return Refused("cannot listen on ", endpoint.ToString());
}

}  // namespace gradwire
