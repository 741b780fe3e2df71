#pragma once

#include "common/process/wait_notice.h"
#include "pserver/core/checkpoint_writer.h"
#include "pserver/core/lobby.h"
#include "pserver/core/partition_loader.h"
#include "pserver/core/status_reporter.h"

namespace gradwire::pserver {

// The pserver's side of proto/internal/pserver.proto, for one replica. It admits trainers, opens
// and ends views, and gives the steps to its Replica. The Host passes it the events that concern
// it, and host.h says what each means. It knows trainers by their ranks in the Context's roster.
class Server {
 public:
  struct Exit {
    // The process's status, and that with which the trainers' streams have been closed.
    absl::Status status;
    absl::Status farewell;
  };

  // `slot` is the replica's position among those of its pserver. Slot 0 speaks for the process.
  Server(Context& context, uint32_t slot);

  // An error from these three ends the message's stream and nothing else. A Join has passed
  // CheckJoin, and has the Context's roster.
  absl::Status HandleJoin(uint32_t trainer, StreamId stream, const std::string& peer,
                          const wire::Join& join);
  absl::Status Handle(uint32_t trainer, const wire::TrainerMessage& message, const Frame& frame);
  // A candidate is a trainer that is not in the roster, and goes by its id.
  absl::Status HandleCandidate(StreamId stream, const std::string& peer, const wire::Join& join);
  void CandidateHeard(uint32_t id) { lobby_.candidates.at(id).last_heard = now_; }
  void CandidateGone(uint32_t id);
  uint32_t OfferId();
  void HandleResize(const wire::Resize& request, wire::ResizeAnswer& answer);
  // The Context has a new roster. This ends the view, and lets go of every stream.
  void Reform();
  void Disconnected(uint32_t trainer) { members_.Disconnect(now_, trainer); }
  void Fetched(uint32_t source, const absl::StatusOr<Frame>& frame);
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
  bool is_training() const { return phase_ == kTraining; }
  bool is_ending() const { return phase_ == kEnding; }
  // An error if the trainer has other settings than the job, as far as that is known.
  absl::Status CheckSettings(const wire::Join& join) const;
  // As Replica::PartitionAt.
  std::shared_ptr<Partition> PartitionAt(uint64_t generation, uint64_t version) const;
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

  // Whether a trainer has said what the job is.
  bool knows_job() const { return job_.instance() != 0; }
  std::string NameOf(uint32_t trainer) const {
    return absl::StrCat("trainer ", members_[trainer].id);
  }
  absl::Status HandleCoordinator(uint32_t trainer, const wire::Request& request,
                                 const Payload& payload);
  absl::Status HandleStep(uint32_t trainer, const wire::TrainerMessage& message,
                          const Payload& payload);
  // Takes a Finish or a Pause.
  absl::Status HandleLastStep(uint32_t trainer, const wire::TrainerMessage& message);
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
  // Tells the lead what the lobby has, unless it has never had anything.
  void SendChanges();
  // Sends heartbeats to the candidates, and drops those that have fallen silent.
  void TendCandidates(absl::Duration interval);
  void CloseCandidates(const absl::Status& status);
  // Answers the Coordinator's OpenView, once the replica has loaded all that it can.
  void AnswerOpenView();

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
  Frame WelcomeFor(uint64_t incarnation) const;
  Frame Heartbeat(const std::string& waiting = "") const;
  // Tells a trainer what the phase has for it: the report, the view, or that the job is done.
  void SendState(uint32_t trainer);
  void Close(uint32_t trainer, const absl::Status& status);

  Context& context_;
  const ServerOptions& options_;
  const absl::Time& now_;
  Effects& effects_;
  const uint32_t slot_;
  Phase phase_ = kGathering;
  Membership members_;
  Lobby lobby_;
  uint64_t changes_sent_ = 0;
  // The first trainer to join says what the job is.
  wire::Join job_;
  wire::ReplicaReport report_;
  // The present view, or the last.
  wire::ClusterView view_;
  // The Coordinator's request to open that view, until it has its response.
  std::optional<uint64_t> open_request_;

  Outbox outbox_;
  std::unique_ptr<Replica> replica_;
  // Which of the Context's Replicas it is.
  uint64_t replica_number_ = 0;
  // The generation of the replica's state. It is 0 until that state is whole.
  uint64_t generation_ = 0;
  std::unique_ptr<PartitionLoader> loader_;
  std::unique_ptr<CheckpointWriter> writer_;

  // The signal that has told this pserver to stop before the job's end.
  std::optional<Context::Signal> signal_;
  absl::Time ended_at_;
  absl::Time last_housekeeping_;
  StragglerDetector stragglers_;
  WaitNotice wait_notice_;
  std::optional<Exit> exit_;
};

}  // namespace gradwire::pserver
