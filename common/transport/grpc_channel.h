#pragma once

#include <grpc/support/time.h>
#include <grpcpp/support/byte_buffer.h>

#include <functional>
#include <optional>
#include <vector>

#include "common/transport/channel.h"
#include "common/transport/intake.h"

namespace gradwire {

// The metadata under which a call shows its ticket or the job's token.
inline constexpr char kAuthorizationKey[] = "authorization";

// Returns the gRPC settings that a server at `address` and its clients have in common.
std::vector<std::pair<const char*, int>> CommonGrpcArguments(const std::string& address);

// Returns the time that lies `seconds` from now, on gRPC's clock.
gpr_timespec DeadlineAfter(double seconds);

// Every tag in a Transport's completion queue points to one of these.
struct Completion {
  StreamId stream = 0;
  std::function<void(bool ok)> handle;
};

enum class CallKind {
  // The call is between two of Gradwire's processes, and each message is an encoded frame.
  kWire,
  // The call is one that stock clients can make too, with a single request. Each message is plain
  // protobuf, and appears as the header of a frame.
  kPublic,
};

// A channel that is one gRPC call. This class reads and writes the messages, one at a time in each
// direction as gRPC demands. Its two subclasses begin and end the call, for a client and a server.
// It is internal to the Transport, which must keep it alive until it has finished.
class GrpcChannel : public Channel {
 public:
  GrpcChannel(const GrpcChannel&) = delete;
  GrpcChannel& operator=(const GrpcChannel&) = delete;

  bool writable() const final { return started_ && !writing_; }
  void Send(Frame frame) final;
  void SetPaused(bool paused) final;
  void StopReceiving() final { SetPaused(false); }
  void Close(const absl::Status& status) final;
  void Cancel() final;
  // A call has an operation under way for as long as it lasts, or else is paused.
  bool finished() const final { return pending_ == 0 && !read_deferred_; }

  // Ends the call without reading the rest of the message that is arriving, and tells the receiver.
  virtual void RefuseMessage(const absl::Status& status) = 0;

  bool started() const { return started_; }
  // The link has no peer until a client has connected, or a server has begun to read.
  const TcpLink& link() const { return link_; }
  uint64_t messages_read() const { return messages_read_; }

 protected:
  explicit GrpcChannel(StreamId id) : id_(id) {}

  // Makes a tag for one kind of operation. Pass it through Expect each time that gRPC is given it.
  Completion MakeTag(std::function<void(bool ok)> handle);
  Completion* Expect(Completion& tag);

  // Says that the call exists, and so can be written to and closed.
  void MarkStarted();
  void BeginReading(CallKind kind, TcpLink link);
  // Makes the channel drop all further frames, since the call is over.
  void EndWrites() { writes_ended_ = true; }
  bool closing() const { return closing_.has_value(); }

  virtual void StartRead(grpc::ByteBuffer* message, Completion* tag) = 0;
  // With `may_hold`, gRPC may keep the message back to send it in one packet with the next.
  virtual void StartWrite(const grpc::ByteBuffer& message, bool may_hold, Completion* tag) = 0;
  virtual void StartClose(const absl::Status& status, Completion* tag) = 0;
  virtual void CancelCall() = 0;
  // Returns whether to read another message after the one that has just arrived.
  virtual bool KeepsReading(CallKind kind) const = 0;
  // Says that the peer will send no more, or that the call has broken.
  virtual void OnReadsEnded() = 0;

 private:
  void OnRead(bool ok);
  void OnWritten(bool ok);
  void CloseIfReady();

  const StreamId id_;
  int pending_ = 0;
  Completion on_read_ = MakeTag([this](bool ok) { OnRead(ok); });
  Completion on_written_ = MakeTag([this](bool ok) { OnWritten(ok); });

  CallKind kind_ = CallKind::kWire;
  TcpLink link_;
  grpc::ByteBuffer incoming_;
  uint64_t messages_read_ = 0;
  bool paused_ = false;
  // The next read is to start when the pause ends.
  bool read_deferred_ = false;
  bool started_ = false;
  bool writing_ = false;
  bool writes_ended_ = false;
  std::optional<absl::Status> closing_;
};

}  // namespace gradwire
