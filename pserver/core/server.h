#pragma once

#include "common/process/wait_notice.h"
#include "pserver/core/checkpoint_writer.h"
#include "pserver/core/partition_loader.h"
#include "pserver/core/status_reporter.h"

namespace gradwire::pserver {

// The pserver's side of proto/internal/pserver.proto, for one replica. It admits trainers, opens
// and ends views, and gives the steps to its Replica. The Host passes it the events that concern
// it, and host.h says what each means.
class Server {
 public:
  // What the Servers of one process share.
  struct Context {
    const ServerOptions options;
    // The time of the event that is being handled, and its effects so far.
    absl::Time now;
    Effects effects;
  };

  struct Exit {
    // The process's status, and that with which the trainers' streams have been closed.
    absl::Status status;
    absl::Status farewell;
  };

  // `slot` is the replica's position among those of its pserver. Slot 0 speaks for the process.
  Server(Context& context, uint32_t slot);

  // An error from these three ends the message's stream and nothing else. A Join has passed
  // CheckJoin.
  absl::Status HandleJoin(StreamId stream, const std::string& peer, const wire::Join& join);
  absl::Status Handle(uint32_t trainer, const wire::TrainerMessage& message, const Frame& frame);
  absl::Status HandleFetch(StreamId stream, const wire::TrainerMessage& message);
  void Disconnected(uint32_t trainer) { members_.Disconnect(now_, trainer); }
  void Fetched(const absl::StatusOr<Frame>& frame);
  void TaskDone(const Task& task);
  void Tick();
  void Stop(const std::string& signal);
  void TrainersAreAlive();
  // Another Server of this process has exited with this farewell. An error ends this one too, and
  // OK means that the job has finished.
  void Follow(const absl::Status& farewell) { farewell.ok() ? EndJob() : ExitNow({{}, farewell}); }
  // Call it after each event. It adds the outbox to the effects, and says if the Server has exited.
  std::optional<Exit> Flush();

  absl::Duration timeout() const { return members_.timeout(); }
  // How many replicas the job has on this pserver, once a view has settled which job it is.
  std::optional<uint32_t> slots() const;
  JobState StateAt(absl::Time now) const;
  absl::Status CheckInvariants() const;

 private:
  enum Phase {
    // There is no view. The trainers get a report whenever they are all there.
    kGathering,
    // The Coordinator has opened a view, whose state is being loaded.
    kLoading,
    kTraining,
    // Every trainer has finished, and only their goodbyes are awaited.
    kEnding,
  };

  struct Signal {
    std::string name;
    absl::Time at;
  };

  absl::Status HandleCoordinator(uint32_t trainer, const wire::Request& request,
                                 const Payload& payload);
  absl::Status HandleStep(uint32_t trainer, const wire::TrainerMessage& message,
                          const Payload& payload);
  absl::Status HandleFinish(uint32_t trainer, uint64_t step);
  void HandleAbort(uint32_t trainer, const wire::Abort& abort);
  void HandleGoodbye(uint32_t trainer);
  // Fails a sync job in which one trainer has finished and another goes on, and so would wait for
  // ever.
  void CheckNobodyGoesOn();

  absl::Status OpenView(const wire::OpenView& request);
  absl::Status ActivateView();
  void EndView(const std::string& why);
  void Dismiss(uint32_t trainer, Member::State state, const std::string& why);
  // Whether the view goes on while trainers come and go, as that of a relaxed job does.
  bool TakesNewcomers() const {
    return phase_ == kTraining && job_.program().relaxed() && job_.rejoins();
  }
  void AdmitNewcomers();
  void ExpelOverdue();
  // Sends the trainers a new report, if it has changed.
  void Report();

  // Enters kEnding.
  void EndJob();
  void ExitNow(const Exit& exit);
  // Exits for a reason that fails the job only if this pserver cannot be done without.
  void Withdraw(const absl::Status& status, const std::string& why);
  void Fail(const absl::Status& cause);

  void TellOperators();
  bool stopped() const { return signal_ || (replica_ && replica_->stop_requested()); }
  bool Traces() const { return options_.tracer && options_.tracer->started(); }
  void Note(std::string line) { effects_.notes.push_back(std::move(line)); }

  Frame FrameOf(wire::PserverMessage message, Payload payload = {}) const;
  void Send(uint32_t trainer, const Frame& frame);
  void SendHeartbeat(uint32_t trainer, const std::string& waiting = "");
  // Tells a trainer what the phase has for it: the report, the view, or that the job is done.
  void SendState(uint32_t trainer);
  void Close(uint32_t trainer, const absl::Status& status);

  const ServerOptions& options_;
  const absl::Time& now_;
  Effects& effects_;
  const uint32_t slot_;
  Phase phase_ = kGathering;
  Membership members_;
  // The first trainer to join says what the job is.
  wire::Join job_;
  wire::ReplicaReport report_;
  // The present view, or the last.
  wire::ClusterView view_;
  // The Coordinator's request to open that view, until it has its response.
  std::optional<uint64_t> open_request_;

  Outbox outbox_;
  std::unique_ptr<Replica> replica_;
  // Counts the Replicas that this server has made, so that a late task of an old one is ignored.
  uint64_t replica_number_ = 0;
  // The generation of the replica's state. It is 0 until that state is whole.
  uint64_t generation_ = 0;
  std::unique_ptr<PartitionLoader> loader_;
  std::unique_ptr<CheckpointWriter> writer_;

  // The signal that has told this pserver to stop before the job's end.
  std::optional<Signal> signal_;
  absl::Time ended_at_;
  absl::Time last_housekeeping_;
  StragglerDetector stragglers_;
  WaitNotice wait_notice_;
  std::optional<Exit> exit_;
};

}  // namespace gradwire::pserver
