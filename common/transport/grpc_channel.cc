#include "common/transport/grpc_channel.h"

#include <grpc/grpc.h>

#include <atomic>

#include "common/transport/endpoint.h"

namespace gradwire {
namespace {

// A message below this size may wait to share a packet with the next.
constexpr size_t kSmallMessageBytes = 32 << 10;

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

// Gives gRPC the message's bytes without copying them.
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

// Takes over the buffer's bytes without copying them.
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

Payload Encode(CallKind kind, const Frame& frame) {
  if (kind == CallKind::kWire) return EncodeFrame(frame);
  Payload message;
  message.AppendCopy(frame.header);
  return message;
}

absl::StatusOr<Frame> Decode(CallKind kind, const Payload& message) {
  if (kind == CallKind::kWire) return DecodeFrame(message);
  if (message.size() > kMaxHeaderBytes)
    return Exhausted("a message of this method holds at most ", kMaxHeaderBytes, " bytes");
  Frame frame{std::string(message.size(), '\0')};
  PayloadReader(message).CopyTo(frame.header.data(), message.size());
  return frame;
}

}  // namespace

std::vector<std::pair<const char*, int>> CommonGrpcArguments(const std::string& address) {
  return {
      {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, kMaxMessageBytes},
      // When gRPC sizes its own window, it buffers hundreds of megabytes ahead of a busy reader.
      // When it does not, a sender is held to the message that is being read and 64 KiB more. Each
      // large message then costs a round trip, which only loopback can afford.
      {GRPC_ARG_HTTP2_BDP_PROBE, !AllLoopback({address})},
      {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 4 << 20},
      {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 << 20},
  };
}

gpr_timespec DeadlineAfter(double seconds) {
  if (seconds <= 0) return gpr_time_0(GPR_CLOCK_MONOTONIC);
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_micros(seconds * 1e6, GPR_TIMESPAN));
}

Completion GrpcChannel::MakeTag(std::function<void(bool)> handle) {
  return {id_, [this, handle = std::move(handle)](bool ok) {
            --pending_;
            handle(ok);
          }};
}

Completion* GrpcChannel::Expect(Completion& tag) {
  ++pending_;
  return &tag;
}

void GrpcChannel::MarkStarted() {
  started_ = true;
  CloseIfReady();
}

void GrpcChannel::BeginReading(CallKind kind, TcpLink link) {
  kind_ = kind;
  link_ = std::move(link);
  StartRead(&incoming_, Expect(on_read_));
}

void GrpcChannel::OnRead(bool ok) {
  if (!ok) return OnReadsEnded();
  ++messages_read_;
  if (absl::StatusOr<Frame> frame = Decode(kind_, Adopt(incoming_)); frame.ok()) {
    receiver().OnFrame(*std::move(frame));
  } else {
    receiver().OnEnded(frame.status());
  }
  read_deferred_ = KeepsReading(kind_);
  SetPaused(paused_);
}

void GrpcChannel::SetPaused(bool paused) {
  paused_ = paused;
  if (!paused && std::exchange(read_deferred_, false)) StartRead(&incoming_, Expect(on_read_));
}

void GrpcChannel::Send(Frame frame) {
  GW_CHECK(writable());
  if (writes_ended_) return;
  writing_ = true;
  StartWrite(Lend(Encode(kind_, frame)), frame.followed && frame.size() < kSmallMessageBytes,
             Expect(on_written_));
}

void GrpcChannel::OnWritten(bool ok) {
  writing_ = false;
  // After a failed write the call is dead, and the read that is under way will say why.
  if (!ok) EndWrites();
  receiver().OnWritable();
  CloseIfReady();
}

void GrpcChannel::Close(const absl::Status& status) {
  if (!closing_) closing_ = status;
  CloseIfReady();
}

void GrpcChannel::CloseIfReady() {
  if (!closing_ || !writable() || writes_ended_) return;
  EndWrites();
  StartClose(*closing_, Expect(on_written_));
}

void GrpcChannel::Cancel() {
  if (!closing_) closing_ = absl::CancelledError();
  StopReceiving();
  EndWrites();
  CancelCall();
}

}  // namespace gradwire
