#pragma once

#include "absl/functional/function_ref.h"
#include "common/process/wait_notice.h"
#include "trainer/client/pending_requests.h"
#include "trainer/client/step_exchange.h"
#include "trainer/coordinator/coordinator.h"
#include "trainer/coordinator/next_roster.h"

namespace gradwire {

// A trainer's side of proto/internal/pserver.proto, for one Roster and one ClusterView. It joins
// the replicas, carries the steps and the requests to those that are in sync, and goes on without
// one that is lost. In the lead it also carries the Coordinator's requests, and writes the next
// roster.
//
// The class owns no thread, clock or socket, so the simulator runs it as it is.
class Session {
 public:
  struct Effects : StreamEffects {
    // Lines for the log.
    std::vector<std::string> notes;
    // A line for the log that says whom this trainer waits for.
    std::optional<std::string> waiting;
  };

  Session(SessionOptions options, StoreContents contents, absl::Time now);
  Session(const Session&) = delete;

  // Every event goes through here. `event` makes one of the calls below, unless the session is
  // over.
  Effects Handle(absl::Time now, absl::FunctionRef<void(Session&)> event);

  // Call it at once, and then several times in each heartbeat interval.
  void Tick();
  // Tells the pservers, for their status, that the trainer is alive and what memory it holds.
  void Report(uint64_t resident_bytes);
  void Received(uint32_t link, const Frame& frame);
  void Closed(uint32_t link, const absl::Status& status);

  // These carry out the ParameterStore's calls. A step may begin, or the job finish, when `idle()`.
  void Push(uint32_t share, uint32_t tensor, const float* gradient, size_t ready);
  void PushRows(uint32_t share, std::vector<Rows> gradients);
  void Commit(std::vector<wire::Commit> commits);
  // Returns the request's id, under which `requests()` will have its response.
  uint64_t Send(Request request);
  void Finish();
  // The session then ends with a redirect, once all trainers have paused.
  void Pause(const SessionOptions::Paused& state);
  void Abort(const absl::Status& cause);

  // Returns where the payload of a frame that is arriving on the link can be received, if it has
  // weights that can go straight into the tensors. The link's earlier frames must have been
  // handled.
  std::optional<Destination> Place(uint32_t link, const std::string& header, size_t bytes) const;

  // Whether the view has begun, and the tensors hold version `exchange().step()`.
  bool idle() const;
  const SessionOptions& options() const { return options_; }
  const wire::ClusterView& view() const { return view_; }
  StepExchange& exchange() { return exchange_; }
  PendingRequests& requests() { return requests_; }
  std::optional<LastStep> last_step() const { return last_step_; }
  uint64_t checkpoint_after() const { return checkpoint_after_; }
  // If the session has ended with kViewEnded, this may say which roster to join next.
  const std::optional<wire::Redirect>& redirect() const { return redirect_; }
  bool steps_have_begun() const { return phase_ >= kTraining && phase_ <= kFinishing; }
  // It is set once the session is over and its streams are closed.
  const std::optional<absl::Status>& result() const { return result_; }

  absl::Status CheckInvariants() const;

 private:
  enum Phase {
    // No replica has sent a view. In the lead, the Coordinator has proposed none.
    kAwaitingView,
    // Some of the view's replicas have yet to send it.
    kStarting,
    kTraining,
    // This trainer has sent Pause, or Finish.
    kPausing,
    kFinishing,
    // A pserver has said that all trainers have finished, and the streams are being closed. In
    // kLate this trainer had not, since it is a successor that was started at the very end.
    kLeaving,
    kLate,
  };

  bool job_is_done() const { return phase_ == kLeaving || phase_ == kLate; }

  // An error from these means that the pserver broke the protocol.
  absl::Status HandleMessage(uint32_t index, const wire::PserverMessage& message,
                             const Payload& payload);
  absl::Status HandleView(uint32_t index, const wire::ClusterView& view);
  absl::Status HandleStep(uint32_t index, const wire::PserverMessage& message,
                          const Payload& payload);
  absl::Status HandleRedirect(const wire::Redirect& redirect);
  void HandleDone(uint32_t index);
  // Sends all that a stream must carry once it has come into the view.
  void CatchUp(uint32_t index);

  // Starts the steps once every replica that is in sync has sent the view.
  void ReviewStart();
  // Between two steps, waits for the replicas that the lead has announced and takes them in.
  void ReviewResyncs();
  // Gives the Coordinator the reports and the responses, and sends its requests.
  void Coordinate();
  void AbandonCoordination();
  bool StepIsComplete() const;

  // Whether a trainer that has paused can go on in this view. If not, this ends the session.
  bool CanGoOnIn(const wire::ClusterView& view);
  wire::Changes WishedChanges() const;
  RosterAuthor author() const { return {options_.roster, contents_.plan, options_.instance}; }
  // The lead writes the next roster, once all trainers have paused or one is lost.
  void ReviewChanges();
  void SendNextRoster(uint32_t index);
  // Whether the steps wait for a change of pservers that could still be undone.
  bool IsMoving() const { return !steps_have_begun() && CanUndoMove(options_.roster); }
  // The lead gives up on a move that has waited too long for some process.
  void ReviewMove();
  void UndoMove(const std::string& why);

  // The link's stream is gone. `silently` means that this trainer has given up on it.
  void HandleBreak(uint32_t index, bool silently);
  // The replica is no longer in the view.
  void DropReplica(uint32_t index, const std::string& why);
  void Reattach(uint32_t index);
  // Before the steps have begun: attaches anew everywhere, and awaits another view.
  void Regroup();
  // After the job's end: the link needs nothing more.
  void RetireLink(uint32_t index);

  // Sends each message to the replicas of its partition. A stream that is not in the view yet gets
  // none, and will catch up.
  void SendStep(StepExchange::Messages messages);
  void SendHeartbeat(uint32_t index);
  // Sends the Pause or the Finish that the phase calls for, if any.
  void SendLastStep(uint32_t index);
  void SendGoodbye(uint32_t index);

  // Only the roster's handover changes.
  SessionOptions options_;
  const StoreContents contents_;
  // A trainer that waits to be taken into the job has no rank.
  const std::optional<uint32_t> rank_ = options_.rank();
  const absl::Time started_at_;
  Phase phase_ = kAwaitingView;
  Links links_;
  wire::ClusterView view_;
  StepExchange exchange_;
  PendingRequests requests_;
  uint64_t next_request_id_ = 0;
  // Only the lead has one.
  std::unique_ptr<Coordinator> coordinator_;
  // By partition: the link for the requests that one replica answers alone.
  std::vector<uint32_t> primaries_;
  // This session has given up a view before its first step, so its Joins must end any other.
  bool has_regrouped_ = false;
  // The last step whose resyncs have been taken up.
  uint64_t resyncs_reviewed_ = 0;
  bool stop_requested_by_pserver_ = false;
  std::optional<LastStep> last_step_;
  uint64_t checkpoint_after_ = 0;
  // A replica has asked for a change, so the lead has those to look at.
  bool has_heard_of_changes_ = false;
  // The state at which this trainer has paused, and the roster that the lead has written.
  wire::Handover paused_;
  std::optional<wire::Roster> next_roster_;
  std::optional<wire::Redirect> redirect_;
  absl::Time done_at_;
  std::optional<absl::Status> result_;

  uint64_t resident_bytes_ = 0;
  WaitNotice wait_notice_;
  Effects effects_;
};

}  // namespace gradwire
