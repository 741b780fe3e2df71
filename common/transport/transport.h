#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "common/base/thread_pool.h"
#include "common/tensor/buffer_pool.h"
#include "common/transport/access.h"
#include "common/transport/frame.h"

namespace gradwire {

// A transport carries streams of frames between this process and others. It can listen, connect, or
// do both. Each stream uses the fastest Channel that both ends' Routes allow.
//
// It is for one thread at a time, which drives it by calling `Next`. Any thread may call `Wake`.
// Proxy variables in the environment are ignored.
class Transport {
 public:
  struct Event {
    enum Kind { kAccepted, kFrame, kClosed };

    Kind kind;
    StreamId stream;
    // A kAccepted event has the peer's address.
    std::string peer;
    // A kFrame event has the frame that has arrived.
    Frame frame;
    // A kClosed event has the peer's status, or says why the stream broke. No event follows it.
    absl::Status status;
  };

  // `method` is the full name of the RPC that the streams call.
  // A call that `access` does not admit is ended before anything is read, and brings no event.
  explicit Transport(std::string method, Route route = Route::kAuto, Access access = {});
  // Cancels the streams that are left. Afterwards no borrowed payload is read any more.
  ~Transport();

  // Serves the method and gRPC's health service. Returns the address, with the port that was bound.
  absl::StatusOr<std::string> Listen(const std::string& address);
  // Also serves a unary method, whose request says nothing. `answer` runs within `Next`.
  void Answer(const std::string& method, std::function<std::string()> answer);
  // Counts the callers that `access` has not admitted, and those of another release.
  uint64_t refused_calls() const;

  // Makes one attempt to open a stream, on which frames can be sent at once. A failure arrives as
  // kClosed: with UNAVAILABLE if another attempt may succeed, with UNAUTHENTICATED if one side does
  // not admit the other, and with FAILED_PRECONDITION if the peer is of another release.
  StreamId Connect(const std::string& address);
  // Calls the method as one that the server has given to `Answer`. The response arrives as the
  // header of a frame, and a failure as it does from Connect.
  StreamId Ask(const std::string& address);

  // Queues the frame, without copying its payload, to leave from the next call of `Flush` or
  // `Next` on. A stream that has closed drops it.
  void Send(StreamId stream, Frame frame);
  // Sends as much of what is queued as can leave with no wait.
  void Flush();

  // A stream whose peer leaves more than this unread is closed with RESOURCE_EXHAUSTED.
  void SetQueueLimit(size_t bytes);

  // Drops the frames that are still queued.
  void Discard(StreamId stream);

  // Sends what is queued, then ends the stream, on a server with `status`. No event follows.
  void Close(StreamId stream, const absl::Status& status = absl::OkStatus());

  // Gives the streams that are closing up to a second to finish.
  void Drain();

  // Returns the next event, or nothing once `wait` has passed or `Wake` has been called.
  std::optional<Event> Next(absl::Duration wait);
  void Wake();
  // Makes `Next` also return whenever a write has ended, and so may have let go of its payload.
  void WakeAfterWrites();

  // `place` says where the payload of a large frame is to be received, if anywhere in particular.
  // It runs within `Next`, once the stream's earlier events have been returned. Nothing is written
  // there after the stream's `Close` or kClosed event. gRPC's streams do not use it.
  using Place =
      std::function<std::optional<Destination>(StreamId, const std::string& header, size_t bytes)>;
  void ReceiveInPlace(Place place);
  // The streams that open from now on take the memory for other large payloads from this pool.
  void ReceiveInto(BufferPool buffers);
  // Has the pool's threads help to copy the bytes of several streams at once. The pool must outlive
  // the transport. It does not go with ReceiveInPlace.
  void UseThreads(ThreadPool& pool);
  // From now on, streams that bring bursts at the same time are read at the same pace. None is left
  // unread for much more than `longest_pause`.
  void Pace(absl::Duration longest_pause);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// Keeps freed memory in the process, which spares gRPC's receive buffers nearly all their page
// faults. It changes malloc for the whole process, so it is for `main` to call.
void TuneAllocatorForStreams();

// With epoll, one thread of a process reads every Transport's sockets and wakes the others, which
// slows small messages by a sixth. With poll each reads its own, which pays while there are few
// `peers`. gRPC chooses when the process makes its first Transport, by an environment variable. A
// PollingChoice sets that variable for as long as it lives, unless the user has.
class PollingChoice {
 public:
  explicit PollingChoice(size_t peers);
  PollingChoice(const PollingChoice&) = delete;
  PollingChoice& operator=(const PollingChoice&) = delete;
  ~PollingChoice();

 private:
  const bool sets_variable_;
};

}  // namespace gradwire
