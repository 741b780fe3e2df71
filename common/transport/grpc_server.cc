#include "common/transport/grpc_server.h"

#include <atomic>
#include <thread>

#include "common/transport/credentials.h"
#include "common/transport/grpc_channel.h"
#include "common/transport/resources.h"
#include "common/transport/sockets.h"

namespace gradwire {

absl::StatusOr<Endpoint> GrpcServer::Start(const std::string& address,
                                           const std::string& direct_method,
                                           const std::function<void(Descriptor)>& take_direct) {
  GW_CHECK(server_ == nullptr);
  GW_ASSIGN_OR_RETURN(Endpoint endpoint, ParseEndpoint(address));
  GW_RETURN_IF_ERROR(access_.CheckListen(endpoint));
  GW_ASSIGN_OR_RETURN(std::vector<Descriptor> sockets, ListenOn(endpoint));
  endpoint.port = LocalEnd(sockets[0].get()).port;

  // A stranger's connection is not kept for long.
  builder_.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 20'000);
  builder_.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, 60'000);
  for (const auto& [name, value] : CommonGrpcArguments(address))
    builder_.AddChannelArgument(name, value);
  builder_.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder_.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  plain_acceptor_ = AddAcceptor(grpc::InsecureServerCredentials());
  if (access_.has_token() || access_.has_tls())
    tls_acceptor_ = AddAcceptor(ServerCredentialsOf(access_.Identity()));
  builder_.RegisterAsyncGenericService(&service_);
  server_ = builder_.BuildAndStart();
  if (!server_) return Refused("cannot listen on ", address, ": gRPC's server did not start");
  KeepIfOutOfThreads(server_);

  const auto hand_over = [this, take_direct](Descriptor socket, Listener::Protocol protocol) {
    if (protocol == Listener::kDirect) return take_direct(std::move(socket));
    Acceptor::NewConnectionParameters connection{.fd = socket.Release()};
    (protocol == Listener::kTls ? tls_acceptor_ : plain_acceptor_)
        ->HandleNewConnection(&connection);
  };
  listener_.emplace(std::move(sockets), access_, direct_method, gate_, hand_over);
  GW_RETURN_IF_ERROR(listener_->Start());
  return endpoint;
}

// gRPC's own listener has one kind of credentials for all callers, and stops for good when the
// descriptors run out. So the Listener accepts, and gives gRPC the sockets through an acceptor.
std::unique_ptr<GrpcServer::Acceptor> GrpcServer::AddAcceptor(
    std::shared_ptr<grpc::ServerCredentials> credentials) {
  return builder_.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      std::move(credentials));
}

void GrpcServer::Stop(double grace_seconds, const std::function<void()>& poll) {
  listener_.reset();
  if (!server_) return;
  std::atomic<bool> stopped = false;
  std::thread stopper([&] {
    server_->Shutdown(DeadlineAfter(grace_seconds));
    stopped = true;
  });
  while (!stopped) poll();
  stopper.join();
}

}  // namespace gradwire
