#pragma once

#include <memory>
#include <optional>

#include "common/process/wait_notice.h"
#include "proto/status.pb.h"
#include "pserver/core/admission.h"
#include "pserver/core/effects.h"
#include "pserver/core/pace.h"
#include "pserver/core/roster.h"
#include "pserver/core/saver.h"

namespace gradwire::pserver {

// The pserver's side of proto/internal/pserver.proto, for one copy of one shard. Each call takes an
// event and returns what to do about it; the class owns no thread, clock, file or socket. After an
// `exit`, make no further call.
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
  // An operator wants the pserver gone, which is no failure of its own. With checkpoints, the first
  // call only asks the trainers to stop, and one that follows it at once is taken for its copy.
  Effects Stop(absl::Time now, absl::string_view signal);
  // The trainers that have no stream are known to be alive, so the wait for them begins anew.
  Effects TrainersAreAlive(absl::Time now);
  // Another copy has exited with this farewell. An error ends the process, and OK means that the
  // job has finished.
  Effects Follow(absl::Time now, const absl::Status& farewell);
  // All but what only the process knows. It is in status.cc.
  v1::PserverStatus Status(absl::Time now) const;

 private:
  // An error ends this stream and nothing else.
  absl::Status Handle(StreamId stream, const Frame& frame);
  absl::Status HandleJoin(StreamId stream, const v1::Join& join);
  absl::Status HandleStep(uint32_t trainer, const v1::TrainerMessage& message,
                          const Payload& payload);
  absl::Status HandleFinish(uint32_t trainer, uint64_t step);
  void HandleAbort(uint32_t trainer, const v1::Abort& abort);
  void HandleGoodbye(uint32_t trainer);

  // These are in rounds.cc.
  void Attach(const v1::Join& join);
  absl::Status HandleFounding(uint32_t trainer, const v1::Question& question,
                              const Payload& payload);
  absl::Status HandleBegin(const v1::Begin& begin);
  absl::Status HandleLaunch();
  void EndRound(const std::string& why);
  void Dismiss(uint32_t trainer, const std::string& why);
  // Sends what the seats and the shard now allow: a new Roll, or Started to a relaxed job's
  // newcomer.
  void ReviewRound();
  void ExpelOverdue();
  bool TakesNewcomers() const { return started_ && job_.program().relaxed() && job_.rejoins(); }
  void SendStarted(Roster::Seat& seat);
  void SendRoll(Roster::Seat& seat);

  void WarnOfStragglers();
  // Tells the log, and the trainers that wait too, who is holding the job up.
  void ReportWaiting();
  void End();
  void SendDone(uint32_t trainer);
  bool Traces() const { return options_.tracer && options_.tracer->started(); }
  void Leave(const absl::Status& outcome, const std::string& why);
  void Forward(Shard::Output output);
  // A trainer that has finished would keep one that goes on waiting for ever.
  absl::Status CheckNobodyGoesOn();
  Frame Seal(v1::PserverMessage message, Payload payload = {}) const;
  void Send(Roster::Seat& seat, const Frame& frame);
  Frame Heartbeat(const std::string& waiting = "") const;
  void Close(StreamId stream, const absl::Status& status);
  void Exit(const absl::Status& outcome, const absl::Status& for_trainers);
  void Fail(const absl::Status& cause);
  // Adds the shard's output to the effects, and hands them over.
  Effects Flush();

  const ServerOptions options_;
  absl::Time now_;
  Roster roster_;
  Pace pace_;
  // The first trainer to join says what the job is.
  v1::Join job_;
  std::unique_ptr<Shard> shard_;
  std::unique_ptr<Saver> saver_;
  // How many there have been.
  uint64_t shards_ = 0;
  // Of the shard, once it is whole.
  uint64_t generation_ = 0;
  v1::Roll roll_;
  std::optional<v1::Begin> round_;
  bool started_ = false;
  absl::Time refreshes_woken_;
  std::optional<std::pair<absl::Time, std::string>> stop_;
  // This process or a trainer has been told to stop before the end.
  bool stopped_ = false;
  // The trainers are writing the checkpoint that they stop with, which may take any time.
  bool stop_agreed_ = false;
  std::optional<absl::Time> done_at_;
  WaitNotice wait_notice_;
  absl::Time waiting_reviewed_;
  Effects effects_;
};

}  // namespace gradwire::pserver
