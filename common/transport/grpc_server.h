#pragma once

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <optional>

#include "common/transport/gate.h"
#include "common/transport/listener.h"

namespace gradwire {

// The listening half of a Transport: a gRPC server, and the Listener that gives it connections.
// Every gRPC call, whatever its method, arrives through `service()`. It is internal to the
// Transport.
class GrpcServer {
 public:
  // The builder must have the Transport's completion queue by the time of Start.
  GrpcServer(grpc::ServerBuilder& builder, const Access& access, Gate& gate)
      : builder_(builder), access_(access), gate_(gate) {}

  // Returns the address, with the port that was bound. It can succeed only once. A connection whose
  // handshake has agreed on `direct_method` goes to `take_direct`, on the Listener's thread.
  absl::StatusOr<Endpoint> Start(const std::string& address, const std::string& direct_method,
                                 const std::function<void(Descriptor)>& take_direct);
  // Accepts no more connections, and waits until every call has ended. Those that are left after
  // `grace_seconds` are cancelled. The calls need the completion queue for that, so `poll` is
  // called again and again to serve it.
  void Stop(double grace_seconds, const std::function<void()>& poll);

  grpc::AsyncGenericService& service() { return service_; }

 private:
  using Acceptor = grpc::experimental::ExternalConnectionAcceptor;

  std::unique_ptr<Acceptor> AddAcceptor(std::shared_ptr<grpc::ServerCredentials> credentials);

  grpc::ServerBuilder& builder_;
  const Access& access_;
  Gate& gate_;
  grpc::AsyncGenericService service_;
  std::shared_ptr<grpc::Server> server_;
  std::unique_ptr<Acceptor> plain_acceptor_, tls_acceptor_;
  std::optional<Listener> listener_;
};

}  // namespace gradwire
