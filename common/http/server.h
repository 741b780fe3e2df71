#pragma once

#include "common/http/service.h"
#include "common/transport/access.h"

namespace gradwire::http {

// An HTTP/1.1 server for the clients that an Access admits. With a token or certificates it takes
// mutual TLS on the same port, and a client on another host must use that. That holds even with
// --plaintext, since a stock client would send the token as it is.
class Server {
 public:
  // `access` must outlive it. Port 0 lets the kernel choose.
  static absl::StatusOr<Server> Listen(const Endpoint& endpoint, const Access& access);

  const Endpoint& endpoint() const { return endpoint_; }
  // Such as "http://127.0.0.1:8000".
  std::string Url() const;

  // Serves each connection on a thread of its own until `should_stop`, which is polled. It then
  // finishes the requests that have begun.
  absl::Status Serve(Service& service, const std::function<bool()>& should_stop);

 private:
  Server(const Access& access, Endpoint endpoint, std::vector<Descriptor> sockets);

  const Access* access_;
  Endpoint endpoint_;
  std::vector<Descriptor> sockets_;
  Owned<SSL_CTX> tls_;
};

}  // namespace gradwire::http
