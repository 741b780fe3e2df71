#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include "common/transport/grpc_channel.h"

namespace gradwire {

// The server's end of a gRPC call. It reads nothing until the call has been admitted. It is
// internal to the Transport.
class GrpcServerChannel final : public GrpcChannel {
 public:
  // Waits for the service's next call. When one comes, `on_call` must set the receiver, and then
  // either admit the call or close the channel. If the server stops first, the channel finishes.
  GrpcServerChannel(StreamId id, grpc::AsyncGenericService& service,
                    grpc::ServerCompletionQueue& queue, std::function<void()> on_call);

  const std::string& method() const { return context_.method(); }
  // Returns the client's address, in numbers.
  std::string Peer() const;
  // Returns the client's metadata under `key`, or an empty string.
  std::string Metadata(const char* key) const;
  // Returns whether the client has shown a valid certificate.
  bool IsCertified() const { return context_.auth_context()->IsPeerAuthenticated(); }

  void Admit(CallKind kind) { BeginReading(kind, {Peer()}); }
  void RefuseMessage(const absl::Status& status) override;

 private:
  void OnCall(bool ok);

  void StartRead(grpc::ByteBuffer* message, Completion* tag) override;
  void StartWrite(const grpc::ByteBuffer& message, bool may_hold, Completion* tag) override;
  void StartClose(const absl::Status& status, Completion* tag) override;
  void CancelCall() override;
  bool KeepsReading(CallKind kind) const override;
  void OnReadsEnded() override;

  const std::function<void()> on_call_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter call_{&context_};
  Completion on_started_ = MakeTag([this](bool ok) { OnCall(ok); });
  // Waiting for this keeps a health watch alive. Other calls learn of their end from a failed read.
  Completion on_call_ended_ = MakeTag([](bool) {});
};

}  // namespace gradwire
