#include "common/transport/grpc_server_channel.h"

#include "absl/strings/str_replace.h"

namespace gradwire {

GrpcServerChannel::GrpcServerChannel(StreamId id, grpc::AsyncGenericService& service,
                                     grpc::ServerCompletionQueue& queue,
                                     std::function<void()> on_call)
    : GrpcChannel(id), on_call_(std::move(on_call)) {
  context_.AsyncNotifyWhenDone(&on_call_ended_);
  service.RequestCall(&context_, &call_, &queue, &queue, Expect(on_started_));
}

void GrpcServerChannel::OnCall(bool ok) {
  if (!ok) return;
  // gRPC reports the end only of a call that has started.
  Expect(on_call_ended_);
  MarkStarted();
  on_call_();
}

std::string GrpcServerChannel::Peer() const {
  // gRPC names a peer by a URI.
  return absl::StrReplaceAll(context_.peer(),
                             {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", "["}, {"%5D", "]"}});
}

std::string GrpcServerChannel::Metadata(const char* key) const {
  const auto& metadata = context_.client_metadata();
  const auto found = metadata.find(key);
  return found == metadata.end() ? "" : std::string(found->second.data(), found->second.size());
}

void GrpcServerChannel::RefuseMessage(const absl::Status& status) { receiver().OnEnded(status); }

void GrpcServerChannel::StartRead(grpc::ByteBuffer* message, Completion* tag) {
  call_.Read(message, tag);
}

// A server holds nothing back: its first write carries the call's headers, and would never end.
void GrpcServerChannel::StartWrite(const grpc::ByteBuffer& message, bool, Completion* tag) {
  call_.Write(message, tag);
}

void GrpcServerChannel::StartClose(const absl::Status& status, Completion* tag) {
  // The text travels as a header, and a client drops a call whose headers pass 8 KiB.
  constexpr size_t kMaxText = 2000;
  // gRPC and Abseil number their codes alike.
  call_.Finish({static_cast<grpc::StatusCode>(status.code()),
                std::string(status.message().substr(0, kMaxText))},
               tag);
}

void GrpcServerChannel::CancelCall() {
  if (started()) context_.TryCancel();
}

bool GrpcServerChannel::KeepsReading(CallKind kind) const {
  return kind == CallKind::kWire && !closing();
}

void GrpcServerChannel::OnReadsEnded() { receiver().OnEnded(absl::OkStatus()); }

}  // namespace gradwire
