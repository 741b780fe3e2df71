#include "trainer/client/session.h"

#include <algorithm>

#include "common/base/invariant.h"
#include "common/base/outcome.h"
#include "common/base/report.h"
#include "common/job/roster.h"
#include "trainer/client/initial_pages.h"

namespace gradwire {
namespace {

using wire::PserverMessage;
using wire::TrainerMessage;

// Whether a stream that gRPC has ended this way may simply have broken.
bool MayHaveBroken(const absl::Status& status) {
  return status.ok() || absl::IsUnavailable(status) || absl::IsCancelled(status) ||
         absl::IsInternal(status) || absl::IsUnknown(status);
}

// Whether a request changes a replica or what it keeps for a step that is done again, compares the
// replicas, or leaves a post that must outlive one of them.
bool NeedsEveryReplica(const wire::Request& request) {
  return request.has_post() || request.has_write_state() || request.read_rows().training() ||
         request.has_snapshot() || request.has_await_written();
}

}  // namespace

Session::Session(SessionOptions options, StoreContents contents, absl::Time now)
    : options_(std::move(options)),
      contents_(std::move(contents)),
      started_at_(now),
      links_(options_, contents_.plan, now),
      exchange_(contents_),
      requests_(links_, view_) {
  if (rank_ != 0) return;
  const auto initial_pages = std::bind_front(InitialPages, std::cref(contents_), true);
  coordinator_ = std::make_unique<Coordinator>(
      Coordinator::Job{contents_.plan, options_.roster, options_.slices, options_.rejoins,
                       *contents_.checkpoints, initial_pages});
}

Session::Effects Session::Handle(absl::Time now, absl::FunctionRef<void(Session&)> event) {
  links_.SetTime(now);
  if (!result_) event(*this);
  if (!result_ && phase_ == kStarting) ReviewStart();
  if (!result_ && steps_have_begun() && links_.replicated()) ReviewResyncs();
  if (!result_ && coordinator_ && !job_is_done()) Coordinate();
  if (!result_ && has_heard_of_changes_ && !job_is_done()) ReviewChanges();
  static_cast<StreamEffects&>(effects_) = links_.TakeEffects();
  return std::exchange(effects_, {});
}

bool Session::StepIsComplete() const {
  return exchange_.complete() && std::ranges::all_of(links_, [this](const Link& link) {
           return !link.in_sync || link.attachment.completed >= exchange_.step();
         });
}

bool Session::idle() const {
  const auto catches_up = [](const Link& link) { return link.attachment.awaited_members != 0; };
  return !result_ && phase_ == kTraining && StepIsComplete() &&
         std::ranges::none_of(links_, catches_up) && !(coordinator_ && coordinator_->installing());
}

void Session::Tick() {
  const absl::Time now = links_.now();
  if (coordinator_ && IsMoving()) ReviewMove();
  if (result_) return;
  if (const absl::Status late = job_is_done() ? absl::OkStatus() : links_.CheckDeadlines();
      !late.ok()) {
    const uint64_t step = exchange_.job_step();
    return Abort(TimedOut(late.message(), step == 0 ? ", before step " : ", at step ",
                          std::max<uint64_t>(1, step)));
  }
  links_.ConnectWhereDue(has_regrouped_);
  for (uint32_t i = 0; i < links_.size() && !result_; ++i) {
    const Link& link = links_[i];
    const absl::Duration timeout = std::min(options_.timeout, link.pserver_timeout);
    // Once the job is done, a Goodbye only spares a pserver its timeout.
    const absl::Duration patience =
        !link.in_sync || link.unreachable ? std::min(timeout, absl::Seconds(1)) : timeout;
    if (job_is_done() && now - done_at_ > patience) {
      links_.Cut(i);
      RetireLink(i);
    } else if (link.connected() && now - std::max(link.last_heard, link.opened) > timeout / 2) {
      // A firewall may have dropped the connection and told neither side.
      links_.Cut(i);
      HandleBreak(i, true);
    } else if (link.connected() && link.state != Link::kJoining &&
               now - link.last_sent >= timeout / (2 * kHeartbeatsPerTimeout)) {
      // That is half the interval that is promised, since a tick may come late.
      SendHeartbeat(i);
    }
  }
}

void Session::Report(uint64_t resident_bytes) {
  resident_bytes_ = resident_bytes;
  for (uint32_t i = 0; i < links_.size(); ++i) {
    if (links_[i].connected()) SendHeartbeat(i);
  }
  std::string awaited = links_.AwaitedPservers();
  if (awaited.empty() && coordinator_) awaited = coordinator_->waiting_for();
  if (awaited.empty() && !rank_) awaited = "the job to take this trainer in";
  effects_.waiting = wait_notice_.Update(links_.now(), awaited);
}

// With replicas, a block could land from one link while another is still writing it.
std::optional<Destination> Session::Place(uint32_t index, const std::string& header,
                                          size_t bytes) const {
  PserverMessage message;
  if (result_ || !steps_have_begun() || links_.replicated() ||
      links_[index].state != Link::kInView || !message.ParseFromString(header) ||
      !message.has_values() || message.generation() != view_.generation()) {
    return std::nullopt;
  }
  return exchange_.PlaceValues(links_[index].partition, message.step(), message.values(), bytes);
}

void Session::Received(uint32_t index, const Frame& frame) {
  Link& link = links_[index];
  link.last_heard = links_.now();
  link.last_error.clear();
  const size_t missing = exchange_.missing();
  const uint64_t completed = link.attachment.completed;
  PserverMessage message;
  const absl::Status status = message.ParseFromString(frame.header)
                                  ? HandleMessage(index, message, frame.payload)
                                  : Invalid("it is not a PserverMessage");
  if (!status.ok()) Abort(Annotate(status, links_.Name(index) + " sent a malformed message"));
  // A stream that has got anywhere, or has lasted, is not flapping.
  if (message.has_response() || exchange_.missing() < missing ||
      link.attachment.completed > completed ||
      links_.now() - link.opened > options_.timeout / kHeartbeatsPerTimeout) {
    link.breaks = 0;
  }
}

absl::Status Session::HandleMessage(uint32_t index, const PserverMessage& message,
                                    const Payload& payload) {
  Link& link = links_[index];
  if (message.has_farewell()) {
    link.farewell = StatusWith(static_cast<Outcome>(message.farewell().outcome()),
                               Printable(message.farewell().message()));
    return absl::OkStatus();
  }
  if (message.has_redirect()) return HandleRedirect(message.redirect());
  if (message.roster_author() != options_.roster.author()) return absl::OkStatus();
  if (link.state == Link::kJoining) {
    if (!message.has_welcome() && options_.redirected) {
      // On a stream that an earlier session has used, the Welcome may be overtaken.
      links_.Cut(index);
      links_.Retry(index);
      return absl::OkStatus();
    }
    if (message.welcome().boot_id() == 0) return Invalid("a stream must begin with Welcome");
    links_.Welcomed(index, message.welcome());
    links_.ConnectWhereDue(has_regrouped_);
    job_is_done() ? SendGoodbye(index) : requests_.SendAgain(index);
    if (next_roster_) SendNextRoster(index);
  }
  if (message.has_done() && options_.tracer) options_.tracer->Import(payload);
  if (message.has_done()) HandleDone(index);
  if (job_is_done() || message.has_welcome()) return absl::OkStatus();

  stop_requested_by_pserver_ |= message.stop_requested();
  if (message.has_stop_after() && link.state == Link::kInView)
    last_step_ = {message.stop_after(), message.pauses()};
  if (link.state == Link::kInView)
    checkpoint_after_ = std::max(checkpoint_after_, message.checkpoint_after());
  if (message.has_view()) return HandleView(index, message.view());
  if (message.has_heartbeat()) {
    const wire::Heartbeat& heartbeat = message.heartbeat();
    link.pserver_timeout = absl::Milliseconds(static_cast<double>(heartbeat.timeout_ms()));
    if (!heartbeat.waiting().empty()) effects_.waiting = Printable(heartbeat.waiting());
  } else if (message.has_report()) {
    if (message.report().number() >= link.attachment.report.number())
      link.attachment.report = message.report();
  } else if (message.has_changes()) {
    if (!message.changes().pservers().empty())
      GW_RETURN_IF_ERROR(ValidatePservers(message.changes().pservers()));
    if (message.changes().number() >= link.attachment.changes.number())
      link.attachment.changes = message.changes();
    has_heard_of_changes_ = coordinator_ != nullptr;
  } else if (message.response().id() >= Coordinator::kFirstRequestId ||
             (link.state == Link::kInView && steps_have_begun())) {
    return HandleStep(index, message, payload);
  }
  // Anything else has overtaken the view, which will make this trainer ask for it again.
  return absl::OkStatus();
}

absl::Status Session::HandleStep(uint32_t index, const PserverMessage& message,
                                 const Payload& payload) {
  Link& link = links_[index];
  if (message.has_response()) {
    const uint64_t id = message.response().id();
    GW_RETURN_IF_ERROR(requests_.Answered(index, message.response(), payload));
    if (id >= Coordinator::kFirstRequestId && requests_.HasResponse(id))
      coordinator_->Answered(links_.now(), requests_.Take(id).body);
    return absl::OkStatus();
  }
  if (message.generation() != view_.generation()) return Invalid("it is of another generation");
  if (message.has_block_norms()) {
    GW_ASSIGN_OR_RETURN(
        auto relays, exchange_.ReceiveNorms(link.partition, message.step(), message.block_norms()));
    SendStep(std::move(relays));
    return absl::OkStatus();
  }
  if (!message.has_values()) return Invalid("it has no body that a trainer takes");
  if (message.values().has_totals())
    link.attachment.completed = std::max(link.attachment.completed, message.step());
  return exchange_.ReceiveValues(link.partition, message.step(), message.values(), payload);
}

absl::Status Session::HandleView(uint32_t index, const wire::ClusterView& view) {
  Link& link = links_[index];
  if (link.state == Link::kInView) return absl::OkStatus();
  GW_RETURN_IF_ERROR(ValidateView(view, options_.roster, options_.slices));
  if (!rank_) return Invalid("its view lacks this trainer");
  if (!link.in_sync) {
    link.attachment.offered_view = view;
    return absl::OkStatus();
  }
  // A replica that has caught up offers the middle of the job, which a new script cannot take up.
  const bool is_midway =
      !steps_have_begun() && !options_.rejoins && view.origin() == wire::ClusterView::ORIGIN_PEER;
  if (is_midway || (phase_ == kStarting && view.members() != view_.members())) {
    Regroup();
    return absl::OkStatus();
  }
  if (phase_ == kAwaitingView) {
    if (!CanGoOnIn(view)) return absl::OkStatus();
    phase_ = kStarting;
    for (const uint32_t replica : view.out_of_sync()) links_[replica].in_sync = false;
  } else if (view.generation() != view_.generation()) {
    return Invalid("it is of another generation");
  }
  if (!link.in_sync) return Invalid("its view leaves itself out");
  if (phase_ == kStarting) view_ = view;
  link.state = Link::kInView;
  if (!std::exchange(link.attachment.has_sent_view, true)) link.breaks = 0;
  if (steps_have_begun()) CatchUp(index);
  return absl::OkStatus();
}

// A pserver says so only if every trainer has finished.
void Session::HandleDone(uint32_t index) {
  links_[index].attachment.has_sent_done = true;
  if (job_is_done()) return;
  phase_ = phase_ == kFinishing ? kLeaving : kLate;
  done_at_ = links_.now();
  AbandonCoordination();
  for (uint32_t i = 0; i < links_.size(); ++i) {
    if (links_[i].connected() && links_[i].state != Link::kJoining) SendGoodbye(i);
  }
}

void Session::CatchUp(uint32_t index) {
  const Link& link = links_[index];
  if (!exchange_.complete() || link.attachment.completed < exchange_.step()) {
    for (StepExchange::Message& message : exchange_.CatchUp(link.partition, links_.replicated())) {
      message.header.set_generation(view_.generation());
      links_.Send(index, std::move(message.header), std::move(message.payload));
    }
  }
  requests_.SendAgain(index);
  SendLastStep(index);
}

void Session::Push(uint32_t share, uint32_t tensor, const float* gradient, size_t ready) {
  SendStep(exchange_.Push(share, tensor, gradient, ready));
}

void Session::PushRows(uint32_t share, std::vector<Rows> gradients) {
  SendStep(exchange_.PushRows(share, std::move(gradients)));
}

void Session::Commit(std::vector<wire::Commit> commits) {
  options_.roster.clear_handover();
  wire::Commit& commit = commits[0];
  commit.set_pause_requested(has_heard_of_changes_ && NeedsPause(WishedChanges()));
  commit.set_stop_requested(commit.stop_requested() || stop_requested_by_pserver_);
  for (uint32_t i = 0; coordinator_ && coordinator_->MayResync(links_.now()) && i < links_.size();
       ++i) {
    const uint64_t members = links_[i].attachment.report.members();
    if (links_[i].in_sync || members == 0) continue;
    wire::Resync& resync = *commit.add_resyncs();
    resync.set_replica(i);
    resync.set_members(members);
  }
  SendStep(exchange_.Commit(std::move(commits)));
}

uint64_t Session::Send(Request request) {
  request.body.set_id(next_request_id_);
  if (request.body.snapshot().has_writer())
    request.body.mutable_snapshot()->set_writer(primaries_[request.partition]);
  std::set<uint32_t> links = {primaries_[request.partition]};
  for (const uint32_t i : links_.ReplicasOf(request.partition)) {
    if (links_[i].in_sync && NeedsEveryReplica(request.body)) links.insert(i);
  }
  requests_.Add(std::move(request), std::move(links));
  return next_request_id_++;
}

void Session::Finish() {
  // A trainer that was restarted at the very end may hear of it from one replica before the others.
  GW_CHECK(idle() || phase_ == kLate);
  phase_ = phase_ == kLate ? kLeaving : kFinishing;
  for (uint32_t i = 0; i < links_.size() && phase_ == kFinishing; ++i) {
    if (links_[i].state == Link::kInView) SendLastStep(i);
  }
}

void Session::ReviewStart() {
  bool ready = true;
  for (uint32_t i = 0; i < links_.size(); ++i) {
    const Link::Attachment& heard = links_[i].attachment;
    if (!links_[i].in_sync || heard.has_sent_view) continue;
    ready = false;
    // The pserver was restarted after the others had begun the view, or they have taken this
    // trainer into an old one.
    if (heard.report.members() != 0 && heard.report.members() != view_.members())
      return DropReplica(i, "it is not in the view");
  }
  if (!ready) return;
  phase_ = kTraining;
  AbandonCoordination();
  resyncs_reviewed_ = view_.version();
  const v1::PserverProgram& program = contents_.plan.pservers(0);
  // With a compression the others get rounded values, so the lead must fetch the same.
  const bool has_initial_values = coordinator_ &&
                                  view_.origin() == wire::ClusterView::ORIGIN_INITIAL &&
                                  program.compression() == v1::COMPRESSION_NONE;
  const bool has_kept_values =
      options_.paused && !options_.paused->was_interrupted && !program.relaxed();
  exchange_.Begin(view_.version(), OwnSharesOf(view_, rank_.value_or(0), program.relaxed()),
                  has_initial_values || has_kept_values);
  primaries_.resize(contents_.plan.pservers_size());
  for (uint32_t i = links_.size(); i-- > 0;) {
    links_[i].attachment.completed = view_.version();
    if (links_[i].in_sync) primaries_[links_[i].partition] = i;
    if (links_[i].state == Link::kInView) CatchUp(i);
  }
}

void Session::ReviewResyncs() {
  const uint64_t step = exchange_.step(), steps = exchange_.totals().complete_steps();
  const bool complete = StepIsComplete();
  if (complete && std::exchange(resyncs_reviewed_, step) != step) {
    std::vector<Coordinator::Target> targets;
    for (const wire::Resync& resync : exchange_.totals().resyncs()) {
      if (resync.replica() >= links_.size()) continue;
      Link& link = links_[resync.replica()];
      if (link.in_sync || link.attachment.report.members() != resync.members()) continue;
      link.attachment.awaited_members = resync.members();
      targets.push_back({resync.replica(), resync.members(), primaries_[link.partition]});
    }
    if (coordinator_ && !targets.empty()) {
      wire::ClusterView view = view_;
      view.set_version(step);
      view.set_steps(steps);
      view.clear_out_of_sync();
      coordinator_->Resync(std::move(view), std::move(targets));
    }
  }
  for (uint32_t i = 0; i < links_.size(); ++i) {
    Link& link = links_[i];
    const Link::Attachment& heard = link.attachment;
    const std::optional<wire::ClusterView>& offer = heard.offered_view;
    if (link.in_sync) continue;
    if (offer && offer->members() == heard.awaited_members && offer->version() == step) {
      link.in_sync = true;
      link.state = Link::kInView;
      link.breaks = 0;
      link.attachment = {heard.number, heard.boot_id, heard.incarnation, {}, heard.changes,
                         true,         step};
      effects_.notes.push_back(absl::StrCat(links_.Name(i), " has caught up on shard ",
                                            link.partition, " at step ", steps));
    } else if (offer ? complete || offer->version() != step
                     : heard.awaited_members != 0 &&
                           heard.awaited_members != heard.report.members()) {
      // The replica has a view that this trainer is not in step with, or will not get one.
      Reattach(i);
    }
  }
}

void Session::Coordinate() {
  if (phase_ == kAwaitingView) {
    std::vector<ReplicaStatus> replicas;
    for (const Link& link : links_) replicas.push_back({link.attachment.report, link.unreachable});
    if (const std::optional<wire::ClusterView> view = coordinator_->Propose(replicas)) {
      if (!CanGoOnIn(*view)) return;
      phase_ = kStarting;
      view_ = *view;
      for (const uint32_t replica : view->out_of_sync()) links_[replica].in_sync = false;
    }
  }
  Coordinator::Actions actions = coordinator_->TakeActions();
  if (!actions.note.empty()) effects_.notes.push_back(actions.note);
  if (!actions.failure.ok()) return Abort(actions.failure);
  if (!actions.setback.empty()) return UndoMove(actions.setback);
  if (actions.starts_over && phase_ == kStarting) return Regroup();
  if (actions.starts_over) AbandonCoordination();
  for (auto& [replica, body, payload] : actions.requests)
    requests_.Add({links_[replica].partition, std::move(body), std::move(payload)}, {replica});
}

void Session::AbandonCoordination() {
  if (!coordinator_) return;
  coordinator_->Abandon();
  requests_.ForgetFrom(Coordinator::kFirstRequestId);
  // Attaching anew tells the other trainers to wait no longer for the replicas that catch up.
  for (uint32_t i = 0; i < links_.size() && !result_; ++i) {
    const Link::Attachment& heard = links_[i].attachment;
    if (heard.awaited_members != 0) links_.Reattach(i, heard.number + 1);
  }
}

void Session::Closed(uint32_t index, const absl::Status& transport_status) {
  Link& link = links_[index];
  const absl::Status status = link.farewell.ok() ? transport_status : link.farewell;
  const Outcome outcome = OutcomeOf(status);
  const bool left = outcome == Outcome::kPserverLeft;
  link.last_error = status.ok() ? "the stream ended" : std::string(status.message());
  if (job_is_done() && (link.attachment.has_sent_done ||
                        !(absl::IsUnavailable(status) || outcome == Outcome::kViewEnded))) {
    RetireLink(index);
  } else if (MayHaveBroken(status) ||
             (!link.in_sync && (left || outcome == Outcome::kPeerFailed))) {
    HandleBreak(index, false);
  } else if (outcome == Outcome::kViewEnded || (left && links_.SiblingOf(index))) {
    link.state = Link::kDisconnected;
    DropReplica(index, link.last_error);
  } else if (IsMoving() && options_.paused && outcome == Outcome::kNone) {
    // A pserver that refuses its new shard must not fail the job.
    HandleBreak(index, false);
    if (coordinator_ && !result_)
      UndoMove(absl::StrCat(links_.Name(index), ": ", status.message()));
  } else {
    link.state = Link::kClosed;
    Abort(left ? PeerFailed(status.message())
          : outcome == Outcome::kPeerFailed
              ? status
              : Annotate(status, links_.Name(index) + " refused this trainer"));
  }
}

void Session::HandleBreak(uint32_t index, bool silently) {
  Link& link = links_[index];
  if (silently && link.state != Link::kJoining) link.last_error.clear();
  links_.Retry(index);
  link.unreachable |= silently;
  if (job_is_done()) return;
  if (!link.in_sync && steps_have_begun()) return Reattach(index);
  const bool hopeless = link.unreachable || link.flapping(links_.now(), options_.timeout / 2);
  const bool holds_up_the_view = phase_ == kStarting && coordinator_ && coordinator_->Needs(index);
  if (hopeless && link.in_sync &&
      (links_.SiblingOf(index) || (holds_up_the_view && links_.replicated()))) {
    DropReplica(index, silently ? "it has fallen silent" : link.last_error);
  }
}

void Session::DropReplica(uint32_t index, const std::string& why) {
  Link& link = links_[index];
  const std::optional<uint32_t> sibling = links_.SiblingOf(index);
  if (job_is_done() || (!link.in_sync && steps_have_begun())) return Reattach(index);
  if (!steps_have_begun() && (!sibling || (coordinator_ && coordinator_->installing())))
    return Regroup();
  if (!sibling)
    return Abort(StatusWith(Outcome::kViewEnded, absl::StrCat(links_.Name(index), ": ", why)));

  effects_.notes.push_back(absl::StrCat("going on without ", links_.Name(index), " for shard ",
                                        link.partition, ": ", why));
  link.in_sync = false;
  Reattach(index);
  if (!steps_have_begun()) return;
  if (primaries_[link.partition] == index) primaries_[link.partition] = *sibling;
  requests_.Drop(index, primaries_[link.partition]);
}

void Session::Reattach(uint32_t index) {
  const bool was_needed = coordinator_ && coordinator_->Needs(index);
  links_.Reattach(index, links_[index].attachment.number + 1);
  if (was_needed) AbandonCoordination();
}

void Session::Regroup() {
  AbandonCoordination();
  uint64_t latest = 0;
  for (const Link& link : links_) latest = std::max(latest, link.attachment.number);
  for (uint32_t i = 0; i < links_.size(); ++i) {
    links_.Reattach(i, latest + 1);
    if (!std::exchange(links_[i].in_sync, true)) links_[i].last_heard = links_.now();
  }
  phase_ = kAwaitingView;
  view_.Clear();
  last_step_.reset();
  checkpoint_after_ = 0;
  has_regrouped_ = true;
}

void Session::RetireLink(uint32_t index) {
  links_[index].state = Link::kClosed;
  if (std::ranges::count(links_, Link::kClosed, &Link::state) < links_.size()) return;
  result_ = phase_ == kLeaving
                ? absl::OkStatus()
                : StatusWith(Outcome::kJobAlreadyFinished, "the job has finished already");
}

void Session::Abort(const absl::Status& cause) {
  result_ = cause;
  AbandonCoordination();
  const Outcome outcome = OutcomeOf(cause);
  TrainerMessage message;
  message.mutable_abort()->set_reason(Printable(cause.message()));
  message.mutable_abort()->set_started(steps_have_begun());
  message.mutable_abort()->set_relayed(outcome == Outcome::kPeerFailed);
  // A trainer whose view has ended, or that has been replaced, must not take the job with it.
  const bool job_goes_on = outcome == Outcome::kViewEnded || outcome == Outcome::kReplaced;
  for (uint32_t i = 0; i < links_.size(); ++i) {
    if (links_[i].connected()) job_goes_on ? links_.Cut(i) : links_.SendAndClose(i, message);
  }
}

void Session::SendStep(StepExchange::Messages messages) {
  for (StepExchange::Message& message : messages) {
    message.header.set_generation(view_.generation());
    // The step may end while the stream of a replica that has been dropped is still reading this.
    if (links_.replicated()) message.payload = message.payload.Copy();
    for (const uint32_t i : links_.ReplicasOf(message.partition)) {
      if (links_[i].state == Link::kInView)
        links_.Send(i, message.header, message.payload, message.turn);
    }
  }
}

void Session::SendHeartbeat(uint32_t index) {
  TrainerMessage message;
  message.mutable_heartbeat()->set_resident_bytes(resident_bytes_);
  links_.Send(index, message);
}

void Session::SendLastStep(uint32_t index) {
  if (phase_ != kPausing && phase_ != kFinishing) return;
  TrainerMessage message;
  message.set_generation(view_.generation());
  message.set_step(exchange_.step());
  phase_ == kPausing ? void(message.mutable_pause()) : void(message.mutable_finish());
  const bool reports =
      options_.tracer && message.has_finish() && !coordinator_ && links_[index].partition == 0;
  links_.Send(index, message, reports ? options_.tracer->Export() : Payload());
}

void Session::SendGoodbye(uint32_t index) {
  TrainerMessage message;
  message.mutable_goodbye();
  links_.Send(index, message);
}

absl::Status Session::CheckInvariants() const {
  if (coordinator_) GW_RETURN_IF_ERROR(coordinator_->CheckInvariants());
  if (result_ || job_is_done()) return absl::OkStatus();
  GW_INVARIANT((phase_ == kAwaitingView) == (view_.generation() == 0));
  for (const Link& link : links_) {
    GW_INVARIANT(link.state != Link::kInView || (link.in_sync && link.attachment.has_sent_view));
    GW_INVARIANT(link.attachment.awaited_members == 0 || (!link.in_sync && exchange_.complete()));
    if (!steps_have_begun()) continue;
    // Every partition has a replica in sync, and none of those is more than one step behind.
    GW_INVARIANT(links_[primaries_[link.partition]].in_sync);
    GW_INVARIANT(!link.in_sync || link.attachment.completed + 1 >= exchange_.step());
  }
  return absl::OkStatus();
}

}  // namespace gradwire
