#include "common/transport/grpc_client_channel.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/create_channel_posix.h>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "common/base/report.h"
#include "common/transport/credentials.h"
#include "common/transport/resources.h"

namespace gradwire {
namespace {

// Gives gRPC the dialed socket, or has it make a second connection if the call must use TLS.
std::shared_ptr<grpc::Channel> OpenConnection(const std::string& address, const Access& access,
                                              Dialed dialed) {
  const std::string server = dialed.server.ToString();
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : CommonGrpcArguments(server)) arguments.SetInt(name, value);
  arguments.SetInt(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1 << GRPC_COMPRESS_NONE);
  if (!dialed.terms.encrypted)
    return grpc::CreateCustomInsecureChannelFromFd(server, dialed.socket.Release(), arguments);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // A shared connection would bring along the back-off of earlier attempts.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC gets an address in numbers, since its own resolver knows only DNS and /etc/hosts.
  const std::string target =
      absl::StrCat(absl::StrContains(dialed.server.host, ':') ? "ipv6:" : "ipv4:",
                   absl::StrReplaceAll(server, {{"%", "%25"}}));
  return grpc::CreateCustomChannel(
      target,
      ClientCredentialsOf(access.Identity(), ParseEndpoint(address)->host,
                          dialed.terms.certificate),
      arguments);
}

}  // namespace

GrpcClientChannel::GrpcClientChannel(StreamId id, const Target& target, Dialed dialed,
                                     const Access& access, grpc::CompletionQueue& queue)
    : GrpcChannel(id),
      kind_(target.kind),
      access_(access),
      server_link_{dialed.server.ToString(), id} {
  if (!dialed.terms.ticket.empty()) context_.AddMetadata(kAuthorizationKey, dialed.terms.ticket);
  const std::shared_ptr<grpc::Channel> connection =
      OpenConnection(target.address, access, std::move(dialed));
  KeepIfOutOfThreads(connection);
  call_ = grpc::GenericStub(connection).PrepareCall(&context_, target.method, &queue);
  call_->StartCall(Expect(on_started_));
}

void GrpcClientChannel::OnStarted(bool ok) {
  if (!ok) return OnReadsEnded();
  BeginReading(kind_, server_link_);
  MarkStarted();
  receiver().OnWritable();
}

void GrpcClientChannel::OnReadsEnded() {
  EndWrites();
  call_->Finish(&status_, Expect(on_finished_));
}

void GrpcClientChannel::OnFinished() {
  // gRPC and Abseil number their codes alike.
  const auto code = static_cast<absl::StatusCode>(status_.error_code());
  std::string text = Printable(status_.error_message());
  // The server has answered the greeting, and neither side can say why it ends a TLS handshake.
  if (access_.has_tls() && code == absl::StatusCode::kUnavailable &&
      absl::StartsWith(text, "failed to connect")) {
    text += "; does it use TLS, with the same authority?";
  }
  receiver().OnEnded({code, text});
}

void GrpcClientChannel::RefuseMessage(const absl::Status& status) {
  receiver().OnEnded(status);
  // A client that only closed would go on reading, for the call's status.
  Cancel();
}

void GrpcClientChannel::StartRead(grpc::ByteBuffer* message, Completion* tag) {
  call_->Read(message, tag);
}

void GrpcClientChannel::StartWrite(const grpc::ByteBuffer& message, bool may_hold,
                                   Completion* tag) {
  grpc::WriteOptions options;
  if (may_hold) options.set_buffer_hint();
  call_->Write(message, options, tag);
}

void GrpcClientChannel::StartClose(const absl::Status&, Completion* tag) { call_->WritesDone(tag); }

void GrpcClientChannel::CancelCall() { context_.TryCancel(); }

}  // namespace gradwire
