#pragma once

#include "absl/functional/function_ref.h"
#include "common/process/wait_notice.h"
#include "trainer/client/pending_requests.h"
#include "trainer/client/step_exchange.h"
#include "trainer/coordinator/coordinator.h"

namespace gradwire {

// A trainer's side of proto/internal/pserver.proto, for one ClusterView. It joins the replicas,
// carries the steps and the requests to those that are in sync, and goes on without one that is
// lost. In trainer 0 it also carries the Coordinator's requests.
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
  void Push(uint32_t tensor, const float* gradient, size_t ready);
  void PushRows(std::vector<Rows> gradients);
  void Commit(wire::Commit commit);
  // Returns the request's id, under which `requests()` will have its response.
  uint64_t Send(Request request);
  void Finish();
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
  std::optional<uint64_t> stop_after() const { return stop_after_; }
  // It is set once the session is over and its streams are closed.
  const std::optional<absl::Status>& result() const { return result_; }

  absl::Status CheckInvariants() const;

 private:
  enum Phase {
    // No replica has sent a view. In trainer 0, the Coordinator has proposed none.
    kAwaitingView,
    // Some of the view's replicas have yet to send it.
    kStarting,
    kTraining,
    // This trainer has sent Finish.
    kFinishing,
    // A pserver has said that all trainers have finished, and the streams are being closed. In
    // kLate this trainer had not, since it is a successor that was started at the very end.
    kLeaving,
    kLate,
  };

  bool steps_have_begun() const { return phase_ == kTraining || phase_ == kFinishing; }
  bool job_is_done() const { return phase_ == kLeaving || phase_ == kLate; }

  // An error from these means that the pserver broke the protocol.
  absl::Status HandleMessage(uint32_t index, const wire::PserverMessage& message,
                             const Payload& payload);
  absl::Status HandleView(uint32_t index, const wire::ClusterView& view);
  absl::Status HandleStep(uint32_t index, const wire::PserverMessage& message,
                          const Payload& payload);
  void HandleDone(uint32_t index);
  // Sends all that a stream must carry once it has come into the view.
  void CatchUp(uint32_t index);

  // Starts the steps once every replica that is in sync has sent the view.
  void ReviewStart();
  // Between two steps, waits for the replicas that trainer 0 has announced and takes them in.
  void ReviewResyncs();
  // Gives the Coordinator the reports and the responses, and sends its requests.
  void Coordinate();
  void AbandonCoordination();
  bool StepIsComplete() const;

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
  void SendFinish(uint32_t index);
  void SendGoodbye(uint32_t index);

  const SessionOptions options_;
  const StoreContents contents_;
  Phase phase_ = kAwaitingView;
  Links links_;
  wire::ClusterView view_;
  StepExchange exchange_;
  PendingRequests requests_;
  uint64_t next_request_id_ = 0;
  // Only trainer 0 has one.
  std::unique_ptr<Coordinator> coordinator_;
  // By partition: the link for the requests that one replica answers alone.
  std::vector<uint32_t> primaries_;
  // This session has given up a view before its first step, so its Joins must end any other.
  bool has_regrouped_ = false;
  // The last step whose resyncs have been taken up.
  uint64_t resyncs_reviewed_ = 0;
  bool stop_requested_by_pserver_ = false;
  std::optional<uint64_t> stop_after_;
  absl::Time done_at_;
  std::optional<absl::Status> result_;

  uint64_t resident_bytes_ = 0;
  WaitNotice wait_notice_;
  Effects effects_;
};

}  // namespace gradwire
