#pragma once

#include <grpcpp/generic/generic_stub.h>

#include "common/transport/dialer.h"
#include "common/transport/grpc_channel.h"

namespace gradwire {

// The client's end of a gRPC call, on a connection of its own. It is internal to the Transport.
class GrpcClientChannel final : public GrpcChannel {
 public:
  struct Target {
    std::string address;
    std::string method;
    CallKind kind = CallKind::kWire;
  };

  // Begins the call with a server that has been dialed. The receiver hears of a failure.
  GrpcClientChannel(StreamId id, const Target& target, Dialed dialed, const Access& access,
                    grpc::CompletionQueue& queue);

  void RefuseMessage(const absl::Status& status) override;

 private:
  void OnStarted(bool ok);
  void OnFinished();

  void StartRead(grpc::ByteBuffer* message, Completion* tag) override;
  void StartWrite(const grpc::ByteBuffer& message, bool may_hold, Completion* tag) override;
  void StartClose(const absl::Status& status, Completion* tag) override;
  void CancelCall() override;
  // A client gets the call's status only once it has read everything.
  bool KeepsReading(CallKind) const override { return true; }
  void OnReadsEnded() override;

  const CallKind kind_;
  const Access& access_;
  const TcpLink server_link_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  grpc::Status status_;

  Completion on_started_ = MakeTag([this](bool ok) { OnStarted(ok); });
  Completion on_finished_ = MakeTag([this](bool) { OnFinished(); });
};

}  // namespace gradwire
