// One gRPC call and its queue. Internal to the Transport.

#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <thread>

#include "common/transport/dialer.h"
#include "common/transport/gate.h"
#include "common/transport/intake.h"
#include "common/transport/shared_memory.h"
#include "common/transport/transport.h"

namespace gradwire {

// The channel arguments that a server and its clients share.
std::vector<std::pair<const char*, int>> SharedChannelArguments(const std::string& address);

// What the streams of one Transport have in common.
struct StreamContext {
  StreamContext(std::string method, Route route, Access access)
      : method(std::move(method)), route(route), access(std::move(access)) {}

  const std::string method;
  const Route route;
  const Access access;
  // By method.
  std::map<std::string, std::function<std::string()>> answers;
  std::deque<Transport::Event> events;
  Gate gate{access};
};

// What a completion queue's tags point to.
struct Completion {
  StreamId stream = 0;
  std::function<void(bool ok)> handle;
  bool is_write = false;
};

// It has at most one read and one write under way, as gRPC demands. It must stay alive until
// `idle()`, and reports what happens by appending to the context's events.
class Stream {
 public:
  Stream(StreamId id, StreamContext& context) : id_(id), context_(context) {}

  // Begin with one of these. `on_call` runs when a client has taken the stream.
  void Accept(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue,
              std::function<void()> on_call);
  void Connect(const std::string& address, grpc::CompletionQueue& queue);

  // Only queues it.
  void Send(const Frame& frame, size_t queue_limit);
  // Starts the next write, or the end of the call.
  void Pump();
  void Discard();
  void Close(const absl::Status& status);
  // Closes without reading or writing any more, and tells the owner.
  void Refuse(const absl::Status& status);
  void Cancel();
  // The owner has handled the frames that it was given.
  void Acknowledge();

  bool idle() const { return pending_ == 0; }
  bool started() const { return started_; }
  // It has no peer until a client has connected, or a server has admitted the call.
  const TcpLink& link() const { return link_; }
  uint64_t messages_read() const { return messages_read_; }
  // How long ago it began to close; 0 if it has not.
  double closing_seconds() const;

 private:
  // A client's connection while it is being opened, on a thread that sets the alarm when it is
  // done.
  struct Dialing {
    std::string address;
    grpc::CompletionQueue* queue = nullptr;
    std::atomic<bool> cancelled = false;
    absl::StatusOr<Dialed> result;
    grpc::Alarm alarm;
    std::thread thread;
  };

  Completion* Expect(Completion& completion);
  Completion Bind(void (Stream::*handler)(bool));
  void OnDialed(bool ok);
  void OnStarted(bool ok);
  void OnRead(bool ok);
  void OnWritten(bool ok);
  void OnFinished(bool ok);
  void OnCallEnded(bool ok);
  void Read();
  // Closes, and tells the owner.
  void Break(const absl::Status& status);
  // Whether a server's call is one to read from.
  absl::Status Admit();
  std::string Header(const char* key) const;
  void AnswerAside(const Frame& request);
  // The next message to write, if one can go now.
  std::optional<Payload> TakeMessage();

  const StreamId id_;
  StreamContext& context_;
  TcpLink link_;

  std::unique_ptr<grpc::GenericServerContext> server_context_;
  std::unique_ptr<grpc::GenericServerAsyncReaderWriter> server_;
  std::function<void()> on_call_;
  std::unique_ptr<Dialing> dialing_;
  std::unique_ptr<grpc::ClientContext> client_context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> client_;
  grpc::Status client_status_;

  Completion on_dialed_ = Bind(&Stream::OnDialed);
  Completion on_started_ = Bind(&Stream::OnStarted);
  Completion on_read_ = Bind(&Stream::OnRead);
  Completion on_written_ = Bind(&Stream::OnWritten);
  Completion on_finished_ = Bind(&Stream::OnFinished);
  Completion on_call_ended_ = Bind(&Stream::OnCallEnded);
  int pending_ = 0;

  // A client's, until the server's first message.
  std::optional<MemoryOffer> offer_;
  std::unique_ptr<SharedMemory> memory_;
  bool owes_bell_ = false;

  grpc::ByteBuffer incoming_;
  std::deque<Frame> outgoing_;
  size_t outgoing_bytes_ = 0;
  uint64_t messages_read_ = 0;
  bool started_ = false;
  // The owner has the stream, or has been told of it.
  bool owned_ = false;
  bool writing_ = false;
  bool writes_ended_ = false;
  std::optional<absl::Status> closing_;
  double closed_at_ = 0;
};

}  // namespace gradwire
