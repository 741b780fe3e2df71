#pragma once

#include <memory>
#include <optional>

#include "pserver/core/admission.h"
#include "pserver/core/effects.h"
#include "pserver/core/roster.h"
#include "pserver/core/shard.h"

namespace gradwire::pserver {

// A pserver's side of proto/pserver.proto. Each call takes an event and returns what to do about
// it; the class owns no thread, clock, file or socket. After an `exit`, make no further call.
class Server {
 public:
  Server(ServerOptions options, absl::Time now);

  Effects Accepted(absl::Time now, StreamId stream, std::string peer);
  Effects Received(absl::Time now, StreamId stream, const Frame& frame);
  // `status` is an error if the transport itself refused the peer.
  Effects Closed(absl::Time now, StreamId stream, const absl::Status& status);
  Effects TaskDone(absl::Time now, Task task);
  // Call it several times in each heartbeat interval.
  Effects Tick(absl::Time now);
  // An operator wants the pserver gone, which is no failure of its own.
  Effects Stop(absl::Time now, absl::string_view signal);

 private:
  // An error ends this stream and nothing else.
  absl::Status Handle(StreamId stream, const Frame& frame);
  absl::Status HandleJoin(StreamId stream, const v1::Join& join);
  absl::Status HandleInitialize(uint32_t trainer, const v1::TrainerMessage& message,
                                const Payload& payload);
  absl::Status HandleStep(uint32_t trainer, const v1::TrainerMessage& message,
                          const Payload& payload);
  absl::Status HandleFinish(uint32_t trainer, uint64_t step);
  void HandleAbort(uint32_t trainer, const v1::Abort& abort);
  void HandleGoodbye(uint32_t trainer);

  void StartIfReady();
  // A trainer that has finished would keep one that goes on waiting for ever.
  absl::Status CheckNobodyGoesOn();
  Frame Seal(v1::PserverMessage message, Payload payload = {}) const;
  void Send(Roster::Seat& seat, const Frame& frame);
  void Broadcast(const Frame& frame);
  Frame Heartbeat() const;
  void Close(StreamId stream, const absl::Status& status);
  void Exit(const absl::Status& outcome, const absl::Status& for_trainers);
  void Fail(const absl::Status& cause);
  // Adds the shard's output to the effects, and hands them over.
  Effects Flush();

  const ServerOptions options_;
  absl::Time now_;
  Roster roster_;
  // The first trainer to join says what the job is.
  v1::Join job_;
  std::unique_ptr<Shard> shard_;
  uint64_t generation_ = 0;
  bool started_ = false;
  std::optional<absl::Time> done_at_;
  Effects effects_;
};

}  // namespace gradwire::pserver
