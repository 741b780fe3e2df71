#include "common/transport/stream.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/create_channel_posix.h>

#include <atomic>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "common/base/clock.h"
#include "common/base/report.h"
#include "common/transport/credentials.h"
#include "common/transport/endpoint.h"
#include "common/transport/health.h"
#include "common/transport/resources.h"
#include "common/transport/sockets.h"

namespace gradwire {
namespace {

// Counted for each queued message, so that small ones are bounded too.
constexpr size_t kMessageOverhead = 256;
constexpr char kAuthorizationKey[] = "authorization";

// The two libraries number their codes alike.
grpc::Status ToGrpc(const absl::Status& status) {
  // The text travels as a header, and a client drops a call whose headers pass 8 KiB.
  constexpr size_t kMaxText = 2000;
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxText))};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), Printable(status.error_message())};
}

// gRPC names a peer by a URI.
std::string AddressIn(const std::string& uri) {
  return absl::StrReplaceAll(uri, {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", "["}, {"%5D", "]"}});
}

// Keeps a chunk alive while gRPC has it. gRPC may end the loan on any thread; the atomic restates
// that hand-over for TSan, which cannot see into the system's library.
class Loan {
 public:
  explicit Loan(std::shared_ptr<const void> owner) : owner_(std::move(owner)) { begun_ = true; }
  ~Loan() { GW_CHECK(begun_); }

 private:
  const std::shared_ptr<const void> owner_;
  std::atomic<bool> begun_ = false;
};

grpc::ByteBuffer Lend(const Payload& message) {
  std::vector<grpc::Slice> slices;
  slices.reserve(message.chunks().size());
  for (const Payload::Chunk& chunk : message.chunks()) {
    slices.emplace_back(
        const_cast<char*>(chunk.bytes.data()), chunk.bytes.size(),
        [](void* loan) { delete static_cast<Loan*>(loan); }, new Loan(chunk.owner));
  }
  return {slices.data(), slices.size()};
}

Payload Adopt(grpc::ByteBuffer& buffer) {
  auto slices = std::make_shared<std::vector<grpc::Slice>>();
  Payload message;
  if (buffer.Dump(slices.get()).ok()) {
    for (const grpc::Slice& slice : *slices) {
      message.Append({{reinterpret_cast<const char*>(slice.begin()), slice.size()}, slices});
    }
  }
  buffer.Clear();
  return message;
}

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const Access& access,
                                           Dialed& dialed) {
  const std::string server = dialed.server.ToString();
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : SharedChannelArguments(server)) arguments.SetInt(name, value);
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

std::vector<std::pair<const char*, int>> SharedChannelArguments(const std::string& address) {
  return {
      {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, kMaxMessageBytes},
      // Left to size its own window, gRPC buffers hundreds of megabytes ahead of a busy reader.
      // Without, a sender is held to the message that is being read and 64 KiB more, so each large
      // one costs a round trip, which only loopback can afford.
      {GRPC_ARG_HTTP2_BDP_PROBE, !AllLoopback({address})},
      {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 4 << 20},
      {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 << 20},
  };
}

Completion Stream::Bind(void (Stream::*handler)(bool)) {
  return {id_,
          [this, handler](bool ok) {
            --pending_;
            (this->*handler)(ok);
          },
          handler == &Stream::OnWritten};
}

Completion* Stream::Expect(Completion& completion) {
  ++pending_;
  return &completion;
}

void Stream::Accept(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue,
                    std::function<void()> on_call) {
  on_call_ = std::move(on_call);
  server_context_ = std::make_unique<grpc::GenericServerContext>();
  server_ = std::make_unique<grpc::GenericServerAsyncReaderWriter>(server_context_.get());
  server_context_->AsyncNotifyWhenDone(&on_call_ended_);
  service.RequestCall(server_context_.get(), server_.get(), &queue, &queue, Expect(on_started_));
}

void Stream::Connect(const std::string& address, grpc::CompletionQueue& queue) {
  owned_ = true;
  dialing_ = std::make_unique<Dialing>();
  Dialing& dialing = *dialing_;
  dialing.address = address;
  dialing.queue = &queue;
  const auto finish = [&dialing, tag = Expect(on_dialed_)](absl::StatusOr<Dialed> result) {
    dialing.result = std::move(result);
    dialing.alarm.Set(dialing.queue, gpr_time_0(GPR_CLOCK_MONOTONIC), tag);
  };
  absl::StatusOr<std::thread> thread = StartThread([this, &dialing, finish] {
    finish(Dial(dialing.address, context_.access, dialing.cancelled));
  });
  if (!thread.ok()) return finish(absl::UnavailableError(thread.status().message()));
  dialing.thread = *std::move(thread);
}

void Stream::OnDialed(bool) {
  const std::unique_ptr<Dialing> dialing = std::move(dialing_);
  if (dialing->thread.joinable()) dialing->thread.join();
  if (dialing->cancelled) return;
  if (!dialing->result.ok()) return Break(dialing->result.status());
  Dialed& dialed = *dialing->result;
  link_ = {dialed.server.ToString(), id_};
  grpc::GenericStub stub(OpenChannel(dialing->address, context_.access, dialed));
  client_context_ = std::make_unique<grpc::ClientContext>();
  if (!dialed.terms.ticket.empty())
    client_context_->AddMetadata(kAuthorizationKey, dialed.terms.ticket);
  if (context_.route == Route::kAuto) offer_ = MemoryOffer::Make();
  if (offer_) client_context_->AddMetadata(kMemoryOfferKey, offer_->text());
  client_ = stub.PrepareCall(client_context_.get(), context_.method, dialing->queue);
  client_->StartCall(Expect(on_started_));
}

void Stream::OnStarted(bool ok) {
  if (!ok) {
    if (client_) client_->Finish(&client_status_, Expect(on_finished_));
    return;
  }
  started_ = true;
  if (server_) {
    // gRPC reports the end only of a call that has started.
    Expect(on_call_ended_);
    on_call_();
    if (const absl::Status status = Admit(); !status.ok()) return Close(status);
  }
  Read();
  Pump();
}

absl::Status Stream::Admit() {
  const std::string peer = AddressIn(server_context_->peer());
  GW_RETURN_IF_ERROR(context_.gate.Admit(peer, Header(kAuthorizationKey),
                                         server_context_->auth_context()->IsPeerAuthenticated()));
  link_ = {peer};
  const std::string& method = server_context_->method();
  if (method == kHealthCheckMethod || method == kHealthWatchMethod ||
      context_.answers.contains(method))
    return absl::OkStatus();
  if (method != context_.method)
    return absl::UnimplementedError("this server offers " + context_.method);
  if (context_.route == Route::kAuto) memory_ = SharedMemory::Grant(Header(kMemoryOfferKey));
  owned_ = true;
  context_.events.push_back({Transport::Event::kAccepted, id_, link_.peer});
  return absl::OkStatus();
}

std::string Stream::Header(const char* key) const {
  const auto& metadata = server_context_->client_metadata();
  const auto found = metadata.find(key);
  return found == metadata.end() ? "" : std::string(found->second.data(), found->second.size());
}

void Stream::Read() {
  if (server_) return server_->Read(&incoming_, Expect(on_read_));
  client_->Read(&incoming_, Expect(on_read_));
}

void Stream::OnRead(bool ok) {
  if (!ok) {
    if (server_) return Break(absl::OkStatus());
    writes_ended_ = true;
    return client_->Finish(&client_status_, Expect(on_finished_));
  }
  ++messages_read_;
  if (offer_) memory_ = offer_->Collect();
  offer_.reset();
  const Payload message = Adopt(incoming_);
  if (memory_ && SharedMemory::IsBell(message)) {
    if (client_ || !closing_) Read();
    return Pump();
  }
  absl::StatusOr<Frame> frame = memory_ ? memory_->Unpack(message) : DecodeFrame(message);
  if (!frame.ok()) Break(frame.status());
  if (!owned_ && frame.ok()) return AnswerAside(*frame);
  if (!closing_) context_.events.push_back({Transport::Event::kFrame, id_, "", *std::move(frame)});
  // A client gets the call's status only once it has read everything.
  if (client_ || !closing_) Read();
}

void Stream::AnswerAside(const Frame& request) {
  const bool known = AsksAbout(request, context_.method);
  if (const auto answer = context_.answers.find(server_context_->method());
      answer != context_.answers.end()) {
    Send({answer->second()}, SIZE_MAX);
    Close(absl::OkStatus());
  } else if (server_context_->method() == kHealthWatchMethod) {
    // The answer never changes, so the call just stays open until one side ends it.
    Send({known ? kHealthServing : kHealthServiceUnknown}, SIZE_MAX);
    Pump();
  } else if (known) {
    Send({kHealthServing}, SIZE_MAX);
    Close(absl::OkStatus());
  } else {
    Close(absl::NotFoundError("no such service"));
  }
}

void Stream::Send(const Frame& frame, size_t queue_limit) {
  if (closing_ || writes_ended_) return;
  auto place = outgoing_.end();
  while (frame.turn != 0 && place != outgoing_.begin() && place[-1].turn > frame.turn) --place;
  outgoing_.insert(place, frame);
  outgoing_bytes_ += frame.size() + kMessageOverhead;
  if (outgoing_bytes_ > queue_limit) {
    Discard();
    return Break(Exhausted("the peer left more than ", FormatBytes(queue_limit), " unread"));
  }
}

void Stream::Discard() {
  outgoing_.clear();
  outgoing_bytes_ = 0;
}

void Stream::Acknowledge() {
  if (!memory_ || !memory_->Acknowledge()) return;
  owes_bell_ = true;
  Pump();
}

std::optional<Payload> Stream::TakeMessage() {
  if (std::exchange(owes_bell_, false)) return SharedMemory::Bell();
  if (outgoing_.empty()) return std::nullopt;
  const Frame& frame = outgoing_.front();
  // A server that is closing reads no more, so it would not hear the Bell.
  std::optional<Payload> message = memory_ ? memory_->Pack(frame, !closing_) : EncodeFrame(frame);
  if (!message) return std::nullopt;
  outgoing_bytes_ -= frame.size() + kMessageOverhead;
  outgoing_.pop_front();
  return message;
}

void Stream::Pump() {
  if (!started_ || writing_ || writes_ended_) return;
  if (const std::optional<Payload> message = TakeMessage()) {
    const grpc::ByteBuffer buffer = Lend(*message);
    writing_ = true;
    // A small message leaves in one packet with the next, if that cannot have to wait for room. A
    // server's first write would never end if it were held back, since it carries the headers.
    grpc::WriteOptions options;
    if (client_ && message->size() < kMinSharedBytes && !outgoing_.empty() &&
        (!memory_ || outgoing_.front().size() < kMinSharedBytes))
      options.set_buffer_hint();
    if (server_) return server_->Write(buffer, options, Expect(on_written_));
    return client_->Write(buffer, options, Expect(on_written_));
  }
  if (!closing_) return;
  writes_ended_ = true;
  if (server_) return server_->Finish(ToGrpc(*closing_), Expect(on_finished_));
  client_->WritesDone(Expect(on_written_));
}

void Stream::OnWritten(bool ok) {
  writing_ = false;
  // The call is dead, and the read that is under way will say so.
  if (!ok) {
    writes_ended_ = true;
    Discard();
  }
  Pump();
}

// Waiting for this keeps a health watch alive. Other calls learn of their end from their read.
void Stream::OnCallEnded(bool) {}

void Stream::OnFinished(bool) {
  writes_ended_ = true;
  if (!client_) return;
  absl::Status status = FromGrpc(client_status_);
  // The server has answered the greeting, and neither side can say why it ends a TLS handshake.
  if (context_.access.has_tls() && absl::IsUnavailable(status) &&
      absl::StartsWith(status.message(), "failed to connect")) {
    status = absl::UnavailableError(
        absl::StrCat(status.message(), "; does it use TLS, with the same authority?"));
  }
  Break(status);
}

void Stream::Break(const absl::Status& status) {
  if (!closing_ && owned_)
    context_.events.push_back({Transport::Event::kClosed, id_, "", {}, status});
  Close(status);
}

void Stream::Refuse(const absl::Status& status) {
  Discard();
  Break(status);
  // A client would go on reading, for the call's status.
  if (client_) Cancel();
}

void Stream::Close(const absl::Status& status) {
  if (closing_) return;
  closing_ = status;
  closed_at_ = MonotonicSeconds();
  Pump();
}

void Stream::Cancel() {
  if (!closing_) closing_ = absl::CancelledError();
  writes_ended_ = true;
  if (dialing_) dialing_->cancelled = true;
  if (client_) client_context_->TryCancel();
  if (server_ && started_) server_context_->TryCancel();
}

double Stream::closing_seconds() const { return closing_ ? MonotonicSeconds() - closed_at_ : 0; }

}  // namespace gradwire
