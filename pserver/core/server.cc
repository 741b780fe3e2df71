#include "pserver/core/server.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_format.h"
#include "common/base/fingerprint.h"
#include "common/base/invariant.h"
#include "common/base/report.h"
#include "common/job/roster.h"
#include "common/process/stop_signals.h"

namespace gradwire::pserver {
namespace {

using wire::PserverMessage;
using wire::TrainerMessage;

// An honest trainer leaves at most one step's values unread, and the answers to one Pull and to a
// few requests.
size_t QueueLimit(const v1::PserverProgram& program) {
  return 3 * (DenseBytes(program) + size_t{512} * program.blocks_size()) + (8 << 20) +
         (program.tables().empty() ? 0 : 2 * kMaxRowBytes);
}

// A process has Servers only while it is in its roster.
const wire::Layout::Pserver& OwnEntry(const Context& context) {
  const wire::Layout& layout = context.roster.layout();
  return layout.pservers(PositionOf(layout, context.options.index).value_or(0));
}

bool IsFromCoordinator(const wire::Request& request) {
  return request.has_open_view() || request.has_load_pages() || request.has_activate_view();
}

}  // namespace

Server::Server(Context& context, uint32_t slot)
    : context_(context),
      options_(context.options),
      now_(context.now),
      effects_(context.effects),
      slot_(slot),
      members_(context.roster, options_.timeout, now_),
      signal_(context.signal),
      stragglers_(members_.size(), now_) {}

void Server::Fetched(uint32_t source, const absl::StatusOr<Frame>& frame) {
  PageFetcher* fetcher = loader_ ? loader_->fetcher() : nullptr;
  if (fetcher == nullptr) return;
  const uint64_t before = fetcher->bytes();
  fetcher->Fetched(now_, source, frame);
  context_.moved_bytes += fetcher->bytes() - before;
}

void Server::TaskDone(const Task& task) {
  if (task.replica_number == replica_number_) task.done(task.result);
}

void Server::Tick() {
  const absl::Duration timeout = members_.timeout();
  // This is half the interval that is promised, since a tick may come late.
  const absl::Duration interval =
      std::min(kLongestHeartbeatInterval, timeout / (2 * kHeartbeatsPerTimeout));
  for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) {
    if (now_ - members_[trainer].last_sent >= interval) Send(trainer, Heartbeat());
  }
  TendCandidates(interval);
  if (loader_ && loader_->fetcher()) loader_->fetcher()->Tick(now_, timeout / 2);
  if (TakesNewcomers()) ExpelOverdue();
  if (now_ - last_housekeeping_ >= std::min(absl::Milliseconds(250), timeout)) {
    last_housekeeping_ = now_;
    if (TakesNewcomers()) replica_->WakeRefreshes();
    TellOperators();
  }

  if (phase_ == kEnding) {
    if (now_ - ended_at_ > timeout) ExitNow({});
  } else if (signal_ && now_ - signal_->at > timeout && !(replica_ && replica_->stop_requested())) {
    // The trainers have not taken up the request. Once they have, their checkpoint takes any time.
    Stop(std::string(signal_->name));
  } else if (const std::string overdue = members_.Overdue(now_); !overdue.empty()) {
    const absl::Status late = generation_ != 0
                                  ? TimedOut(overdue, ", at step ", replica_->steps_done() + 1)
                                  : TimedOut(overdue, ", before step 1");
    const bool started_after_the_end =
        !replica_ && options_.checkpoints && options_.checkpoints->AnyJobHasFinished();
    Withdraw(started_after_the_end ? absl::OkStatus() : late,
             absl::StrCat("pserver ", options_.index, ": ", late.message()));
  }
}

void Server::Stop(const std::string& signal) {
  if (signal_ && now_ - signal_->at < absl::Seconds(kSignalCopySeconds)) return;
  const bool asks = !signal_ && options_.checkpoints && phase_ != kEnding &&
                    (phase_ == kTraining || context_.resizing);
  if (phase_ != kEnding) context_.signal = signal_ = {signal, now_};
  if (slot_ == 0)
    Note(absl::StrCat("stopping on ", signal, asks ? ", once there is a checkpoint" : ""));
  for (uint32_t trainer = 0; asks && trainer < members_.size(); ++trainer)
    Send(trainer, Heartbeat());
  if (!asks) {
    Withdraw(absl::OkStatus(),
             absl::StrCat(gradwire::NameOf(OwnEntry(context_)), " was stopped by ", signal));
  }
}

void Server::TrainersAreAlive() {
  for (Member& member : members_) {
    if (member.stream == 0) member.last_heard = now_;
  }
}

absl::Status Server::Handle(uint32_t trainer, const TrainerMessage& message, const Frame& frame) {
  Member& member = members_[trainer];
  member.last_heard = now_;
  member.sent_bytes += frame.size();
  absl::Status status;
  if (message.body_case() == TrainerMessage::BODY_NOT_SET) {
    return Invalid("malformed message: it has no body");
  } else if (message.has_fetch_pages() || message.has_resize()) {
    return Invalid("malformed message: this stream has joined already");
  } else if (message.has_heartbeat()) {
    member.resident_bytes = message.heartbeat().resident_bytes();
  } else if (message.has_abort()) {
    HandleAbort(trainer, message.abort());
  } else if (message.has_goodbye()) {
    HandleGoodbye(trainer);
  } else if (IsFromCoordinator(message.request())) {
    status = HandleCoordinator(trainer, message.request(), frame.payload);
  } else {
    status = HandleStep(trainer, message, frame.payload);
  }
  if (!absl::IsInvalidArgument(status)) return status;
  const auto* body = TrainerMessage::descriptor()->FindFieldByNumber(message.body_case());
  return Annotate(status, absl::StrCat("malformed ", body->message_type()->name()));
}

absl::Status Server::HandleJoin(uint32_t trainer, StreamId stream, const std::string& peer,
                                const wire::Join& join) {
  if (join.boot_id() != 0 && join.boot_id() != options_.boot_id)
    return StatusWith(Outcome::kViewEnded, "it was restarted, and has lost its shard");
  Member& member = members_[trainer];
  // Until the job has begun, trainers that have all left bind nobody.
  const bool new_job = generation_ == 0 && std::ranges::none_of(members_, &Member::stream) &&
                       (phase_ == kGathering || join.instance() != member.instance);
  if (absl::Status same = new_job ? absl::OkStatus() : CheckSameJob(join, job_); !same.ok()) {
    if (member.stream == 0) member.remark = absl::StrCat("one was refused: ", same.message());
    return same;
  }
  const absl::Duration old_timeout = members_.timeout();
  const StreamId old_stream = member.stream;
  GW_ASSIGN_OR_RETURN(const bool attached_anew, members_.Claim(now_, trainer, stream, peer, join));
  if (old_stream != 0)
    effects_.closes.push_back(
        {old_stream, absl::UnavailableError("a newer stream replaced this one")});
  if (attached_anew) {
    if (writer_) writer_->Forget(trainer);
    if (TakesNewcomers() && !join.ends_view()) {
      replica_->Lose(trainer);
    } else if (phase_ == kLoading || phase_ == kTraining) {
      EndView(absl::StrCat(NameOf(trainer), " has joined anew"));
    }
  } else if (phase_ == kTraining && std::has_single_bit(++member.reconnections)) {
    Note(absl::StrCat(NameOf(trainer), " has reconnected ", Count(member.reconnections, "time")));
  }
  if (new_job) job_ = join;
  if (trainer == 0) *job_.mutable_roster() = join.roster();
  if (join.traces() && options_.tracer)
    options_.tracer->Start(members_.size() + join.roster().layout().pservers_size());
  effects_.queue_limit = QueueLimit(join.program()) + (Traces() ? kMaxTraceBytes : 0);
  if (!join.program().relaxed())
    effects_.longest_pause = members_.timeout() / kHeartbeatsPerTimeout;

  Send(trainer, WelcomeFor(member.incarnation));
  for (uint32_t each = 0; members_.timeout() < old_timeout && each < members_.size(); ++each)
    Send(each, Heartbeat());
  // A trainer that has attached anew will be in the next report.
  if (!attached_anew || phase_ == kEnding) SendState(trainer);
  SendChanges();
  return absl::OkStatus();
}

absl::Status Server::CheckSettings(const wire::Join& join) const {
  return generation_ != 0 ? CheckSameSettings(join, job_) : absl::OkStatus();
}

std::shared_ptr<Partition> Server::PartitionAt(uint64_t generation, uint64_t version) const {
  return generation_ != 0 && generation == generation_ ? replica_->PartitionAt(version) : nullptr;
}

absl::Status Server::HandleCoordinator(uint32_t trainer, const wire::Request& request,
                                       const Payload& payload) {
  if (trainer != 0) return Invalid("only the lead opens a view");
  if (phase_ == kEnding) return absl::OkStatus();
  if (request.has_open_view()) {
    if (phase_ == kGathering) GW_RETURN_IF_ERROR(OpenView(request.open_view()));
    open_request_ = request.id();
    return absl::OkStatus();
  }
  if (phase_ == kGathering) return Invalid("no view is open");
  if (phase_ == kLoading && request.has_activate_view()) GW_RETURN_IF_ERROR(ActivateView());
  if (phase_ == kLoading) {
    if (view_.origin() == wire::ClusterView::ORIGIN_LIVE) return Invalid("this view loads nothing");
    GW_ASSIGN_OR_RETURN(const PageBatch batch, PageBatch::Unpack(request.load_pages(), payload));
    for (const Page& page : batch.pages)
      GW_RETURN_IF_ERROR(replica_->partition().Write(page.header, page.payload));
  }
  outbox_.Respond(0, request.id());
  return absl::OkStatus();
}

absl::Status Server::OpenView(const wire::OpenView& request) {
  wire::ClusterView view = request.view();
  if (view.members() == 0 || view.members() != members_.Digest(false))
    return StatusWith(Outcome::kViewEnded, "the trainers have changed since its report");
  GW_RETURN_IF_ERROR(CheckOpenView(request, job_, context_.roster, options_));
  if (replica_ && replica_->IsBusy()) return Invalid("it came before the report");
  view.clear_addresses();
  for (const Member& member : members_) view.add_addresses(member.address);
  if (view.origin() != wire::ClusterView::ORIGIN_LIVE) {
    writer_.reset();
    loader_.reset();
    replica_.reset();
    generation_ = 0;
    replica_number_ = ++context_.replicas_made;
    context_.handover_is_over |= view.origin() != wire::ClusterView::ORIGIN_HANDOVER;
    const auto partition = std::make_shared<Partition>(
        job_.program(), TableBudgetOf(job_, options_), NewCopyOnWriteMemory(options_.buffers));
    replica_ = std::make_unique<Replica>(partition, view, PartitionOf(job_) == 0, outbox_);
    loader_ = std::make_unique<PartitionLoader>(*partition, request, job_, context_, outbox_);
    partition->tables().UseThreads({options_.helpers});
  } else if (view.generation() != generation_ || view.generation() != report_.generation() ||
             view.version() < report_.oldest() || view.version() > report_.newest()) {
    return Invalid("the replica has no version ", view.version(), " of that generation");
  } else if (job_.program().geo()) {
    // Its versions count the exchanges.
    view.set_steps(replica_->steps_done());
  }
  phase_ = kLoading;
  view_ = std::move(view);
  report_.set_members(0);
  for (Member& member : members_) member.state = Member::kWorking;
  return absl::OkStatus();
}

void Server::AnswerOpenView() {
  std::optional<wire::Response> result = loader_ ? loader_->result() : wire::Response();
  if (!open_request_ || !result) return;
  // A change of pservers that fails is undone. If that fails too, only a checkpoint is left.
  if (view_.origin() == wire::ClusterView::ORIGIN_HANDOVER && !CanUndoMove(context_.roster) &&
      result->result() == wire::Response::RESULT_FAILED) {
    result->set_result(wire::Response::RESULT_LOST);
  }
  context_.handover_is_over |= result->result() == wire::Response::RESULT_LOST;
  outbox_.Respond(0, *std::exchange(open_request_, std::nullopt), *std::move(result));
}

absl::Status Server::ActivateView() {
  if (open_request_ || !replica_->partition().HasAllWeights() || (loader_ && !loader_->result()))
    return Invalid("the replica is not whole");
  phase_ = kTraining;
  generation_ = view_.generation();
  loader_.reset();
  replica_->BeginView(view_);
  context_.resizing = false;
  // A launcher learns from this that the job may be able to do without a trainer.
  if (IsElastic(job_) && context_.roster.epoch() == 0) effects_.roster = context_.roster;
  if (!writer_) {
    const SnapshotSink::Destination destination{
        options_.checkpoints ? &*options_.checkpoints : nullptr, job_.replica(), PartitionOf(job_),
        generation_, options_.boot_id};
    writer_ = std::make_unique<CheckpointWriter>(replica_->partition(), destination, outbox_);
  }
  const uint32_t first_holder = job_.roster().layout().pservers(PartitionOf(job_)).id();
  Note(absl::StrCat("holding ", Count(job_.program().blocks_size(), "block"), " (",
                    FormatBytes(DenseBytes(job_.program())), ") for ",
                    Count(members_.size(), "trainer"),
                    slot_ > 0 ? absl::StrCat(", as a replica of pserver ", first_holder) : "",
                    view_.steps() > 0 ? absl::StrCat(", from step ", view_.steps()) : ""));
  for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) SendState(trainer);
  return absl::OkStatus();
}

void Server::EndView(const std::string& why) {
  if (phase_ == kTraining && slot_ == 0)
    Note(absl::StrCat(why, ", after step ", replica_->steps_done()));
  phase_ = kGathering;
  open_request_.reset();
  for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) {
    if (members_[trainer].state != Member::kWaiting) Dismiss(trainer, Member::kDismissed, why);
  }
}

void Server::Dismiss(uint32_t trainer, Member::State state, const std::string& why) {
  Member& member = members_[trainer];
  member.state = state;
  member.has_contributed = member.paused = false;
  if (writer_) writer_->Forget(trainer);
  Close(trainer, StatusWith(Outcome::kViewEnded, why));
}

void Server::AdmitNewcomers() {
  for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) {
    if (members_[trainer].state != Member::kWaiting || replica_->IsBusy(trainer)) continue;
    replica_->Admit(trainer, view_);
    members_[trainer].state = Member::kWorking;
    view_.set_origin(wire::ClusterView::ORIGIN_LIVE);
    Note(absl::StrCat(NameOf(trainer), " has joined anew, after step ", replica_->steps_done()));
    SendState(trainer);
  }
}

void Server::ExpelOverdue() {
  // The lead cannot be done without, since it has the job's results to write.
  for (uint32_t trainer = 1; phase_ == kTraining && trainer < members_.size(); ++trainer) {
    const Member& member = members_[trainer];
    if (!members_.IsOverdue(now_, member) && !(member.lost && member.has_work())) continue;
    Note(absl::StrCat(NameOf(trainer), " (", members_[trainer].peer,
                      ") is lost; the others take its batches"));
    Dismiss(trainer, Member::kExpelled, "it was silent for too long");
    replica_->Lose(trainer);
    SendChanges();
    if (std::ranges::none_of(members_, &Member::has_work)) EndJob();
  }
}

void Server::Report() {
  const uint64_t members = replica_ && replica_->IsBusy() ? 0 : members_.Digest(true);
  if (members == report_.members()) return;
  const bool all_continue = std::ranges::all_of(members_, &Member::continues);
  report_.set_awaits_handover(context_.roster.has_handover() && (job_.rejoins() || all_continue));
  report_.set_all_continue(job_.program().geo() && all_continue);
  report_.set_number(report_.number() + 1);
  report_.set_members(members);
  report_.set_generation(job_.program().relaxed() ? 0 : generation_);
  if (replica_) replica_->Describe(report_);
  for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) SendState(trainer);
}

absl::Status Server::HandleStep(uint32_t trainer, const TrainerMessage& message,
                                const Payload& payload) {
  if (message.has_finish() && payload.size() > 0 && Traces()) {
    options_.tracer->Import(payload);
    // Another trainer's Goodbye has come first, so the lead has not had this timeline.
    if (phase_ == kEnding) SendState(0);
  }
  if (phase_ == kEnding) return absl::OkStatus();
  if (phase_ != kTraining || !members_[trainer].in_view())
    return Invalid("the job has not started");
  if (message.generation() != generation_) {
    return Refused("the message is of generation ", ToHex(message.generation()),
                   " but the replica is of generation ", ToHex(generation_));
  }
  const wire::Request& request = message.request();
  const bool only_reads = message.has_pull() || (message.has_request() && !request.has_claim() &&
                                                 !request.has_write_state());
  members_[trainer].has_contributed |= !only_reads;
  if (request.has_snapshot() || request.has_await_written())
    return writer_->HandleRequest(trainer, request);
  if (message.has_request()) return replica_->HandleRequest(trainer, request, payload);
  if (message.has_finish() || message.has_pause()) return HandleLastStep(trainer, message);
  GW_ASSIGN_OR_RETURN(const bool committed, replica_->HandleStep(trainer, message, payload));
  if (!committed) return absl::OkStatus();
  if (message.commit().leaving() && !std::exchange(members_[trainer].leaving, true)) SendChanges();
  // A trainer with several shares gives its time in the first.
  const std::vector<Share>& shares = replica_->open_step(trainer).shares();
  const bool is_first =
      shares.size() == 1 || message.share() == 0 || shares[message.share() - 1].rank != trainer;
  if (Works(message.commit()) && is_first)
    stragglers_.Record(trainer, message.commit().busy_seconds());
  CheckNobodyGoesOn();
  return absl::OkStatus();
}

absl::Status Server::HandleLastStep(uint32_t trainer, const TrainerMessage& message) {
  const uint64_t step = message.step();
  const StepAggregator& open = replica_->open_step(trainer);
  if (step + 1 != open.step() || open.HasCommitted(trainer))
    return Invalid("it ends at step ", step, " while step ", open.step(), " is open");
  replica_->Leave(trainer);
  if (message.has_pause()) {
    members_[trainer].paused = true;
    CheckNobodyGoesOn();
    if (lobby_.Describe(members_, false).all_paused()) SendChanges();
    return absl::OkStatus();
  }
  members_[trainer].state = Member::kFinished;
  std::ranges::none_of(members_, &Member::has_work) ? EndJob() : CheckNobodyGoesOn();
  return absl::OkStatus();
}

void Server::CheckNobodyGoesOn() {
  // The trainers of a geo job may disagree on a pause that was asked for just as a view ended.
  if (job_.program().geo() && std::ranges::any_of(members_, &Member::paused)) {
    for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) {
      if (replica_->open_step(trainer).HasCommitted(trainer))
        return EndView(absl::StrCat(NameOf(trainer), " has not paused with the others"));
    }
  }
  const auto finished = std::ranges::find(members_, Member::kFinished, &Member::state);
  if (job_.program().relaxed() || finished == members_.end()) return;
  for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) {
    if (const StepAggregator& open = replica_->open_step(trainer); open.HasCommitted(trainer)) {
      return Fail(Refused("trainer ", finished->id, " has finished, but ", NameOf(trainer),
                          " began step ", open.step()));
    }
  }
}

void Server::HandleAbort(uint32_t trainer, const wire::Abort& abort) {
  const std::string reason = Printable(abort.reason());
  Member& member = members_[trainer];
  if (phase_ != kEnding && (member.has_contributed || (phase_ == kTraining && abort.started()))) {
    return Fail(abort.relayed() ? StatusWith(Outcome::kPeerFailed, reason)
                                : PeerFailed(absl::StrCat(NameOf(trainer), ": ", reason)));
  }
  member.remark = reason;
  Note(absl::StrCat(NameOf(trainer), " left before it had a part in the job"));
  Close(trainer, absl::OkStatus());
}

void Server::HandleGoodbye(uint32_t trainer) {
  EndJob();
  members_[trainer].state = Member::kDeparted;
  // Timelines may still come for the lead.
  if (trainer != 0 || !Traces()) Close(trainer, absl::OkStatus());
  if (std::ranges::all_of(members_, &Member::is_gone)) ExitNow({});
}

void Server::EndJob() {
  if (phase_ == kEnding) return;
  if (phase_ == kTraining && slot_ == 0) Note(DescribeEnd(*replica_, stopped()));
  phase_ = kEnding;
  ended_at_ = now_;
  CloseCandidates(JobHasFinished());
  for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) SendState(trainer);
}

void Server::ExitNow(const Exit& exit) {
  if (exit_) return;
  for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) Close(trainer, exit.farewell);
  CloseCandidates(exit.farewell);
  exit_ = exit;
  if (exit.status.ok() && stopped() && options_.fail_if_stopped)
    exit_->status = absl::CancelledError("the job was stopped before its end");
}

void Server::Withdraw(const absl::Status& status, const std::string& why) {
  ExitNow({status, phase_ == kEnding ? absl::OkStatus() : StatusWith(Outcome::kPserverLeft, why)});
}

void Server::Fail(const absl::Status& cause) {
  const std::string own = absl::StrCat("pserver ", options_.index, ": ", cause.message());
  ExitNow({cause, OutcomeOf(cause) == Outcome::kPeerFailed ? cause : PeerFailed(own)});
}

std::optional<uint32_t> Server::slots() const {
  return generation_ != 0 ? std::optional(job_.roster().layout().copies()) : std::nullopt;
}

JobState Server::StateAt(absl::Time now) const {
  const PageFetcher* fetcher = loader_ && phase_ == kLoading ? loader_->fetcher() : nullptr;
  const auto state = phase_ == kEnding     ? v1::PserverStatus::FINISHED
                     : phase_ == kTraining ? v1::PserverStatus::TRAINING
                     : fetcher != nullptr  ? v1::PserverStatus::MOVING
                                           : v1::PserverStatus::WAITING;
  return {now,           state,
          members_,      lobby_,
          job_.slices(), fetcher ? fetcher->pieces_left() : 0,
          stragglers_,   generation_ != 0 ? replica_.get() : nullptr};
}

void Server::TellOperators() {
  if (slot_ != 0) return;
  // The first pserver speaks for all about stragglers, and to the trainers.
  const bool speaks = options_.index == context_.roster.layout().pservers(0).id();
  for (const auto& [trainer, seconds, usual] : stragglers_.Review(now_)) {
    if (!speaks) continue;
    Note(
        absl::StrFormat("warning: trainer %d (%s) is a straggler: it works for %.1f ms on a step, "
                        "and the others for %.1f ms",
                        members_[trainer].id, members_[trainer].peer, 1e3 * seconds, 1e3 * usual));
  }
  const Holdup holdup = FindHoldup(StateAt(now_));
  const uint64_t steps = generation_ != 0 ? replica_->steps_done() : 0;
  const std::optional<std::string> line = wait_notice_.Update(now_, holdup.awaited, steps);
  if (!line) return;
  Note(*line);
  for (const uint32_t trainer : holdup.waiting) {
    if (speaks) Send(trainer, Heartbeat(*line));
  }
  for (const auto& [id, candidate] : lobby_.candidates) {
    if (speaks) effects_.sends.push_back({candidate.stream, Heartbeat(*line)});
  }
}

Frame Server::FrameOf(PserverMessage message, Payload payload) const {
  message.set_generation(generation_);
  message.set_roster_author(context_.roster.author());
  message.set_stop_requested(signal_.has_value());
  if (const auto step = phase_ == kTraining ? replica_->stop_after() : std::nullopt) {
    message.set_stop_after(*step);
    message.set_pauses(replica_->pauses());
  }
  if (phase_ == kTraining) message.set_checkpoint_after(replica_->checkpoint_after());
  return {message.SerializeAsString(), std::move(payload)};
}

void Server::Send(uint32_t trainer, const Frame& frame) {
  Member& member = members_[trainer];
  member.last_sent = now_;
  if (member.stream == 0) return;
  member.received_bytes += frame.size();
  effects_.sends.push_back({member.stream, frame});
}

Frame Server::WelcomeFor(uint64_t incarnation) const {
  PserverMessage message;
  wire::Welcome& welcome = *message.mutable_welcome();
  welcome.set_boot_id(options_.boot_id);
  welcome.set_incarnation(incarnation);
  welcome.set_timeout_ms(absl::ToInt64Milliseconds(members_.timeout()));
  return FrameOf(message);
}

Frame Server::Heartbeat(const std::string& waiting) const {
  PserverMessage message;
  message.mutable_heartbeat()->set_waiting(waiting);
  message.mutable_heartbeat()->set_timeout_ms(absl::ToInt64Milliseconds(members_.timeout()));
  return FrameOf(message);
}

void Server::SendState(uint32_t trainer) {
  PserverMessage message;
  if (phase_ == kGathering) *message.mutable_report() = report_;
  if (phase_ == kTraining && members_[trainer].in_view()) *message.mutable_view() = view_;
  if (phase_ == kEnding) message.mutable_done();
  if (message.body_case() == PserverMessage::BODY_NOT_SET) return;
  const bool exports = message.has_done() && trainer == 0 && Traces();
  Send(trainer, FrameOf(message, exports ? options_.tracer->Export() : Payload()));
}

void Server::Close(uint32_t trainer, const absl::Status& status) {
  if (members_[trainer].stream == 0) return;
  effects_.closes.push_back({members_[trainer].stream, status});
  Disconnected(trainer);
}

std::optional<Server::Exit> Server::Flush() {
  if (open_request_) AnswerOpenView();
  context_.handover_is_over |= replica_ && replica_->has_begun_a_step();
  Outbox outbox = std::exchange(outbox_, {});
  if (!outbox.failure.ok()) Fail(outbox.failure);
  if (exit_) return exit_;

  for (Outbox::Message& message : outbox.messages) {
    // An update may end after its trainer has left the roster.
    if (message.to >= members_.size()) continue;
    // The totals must stay behind the step's blocks.
    const uint32_t turn = message.header.values().has_totals() ? 0 : message.turn;
    Frame frame = FrameOf(std::move(message.header), std::move(message.payload));
    frame.turn = turn;
    for (uint32_t i = message.to.value_or(0); i <= message.to.value_or(members_.size() - 1); ++i) {
      if (members_[i].in_view()) Send(i, frame);
    }
  }
  for (Fetch& fetch : outbox.fetches)
    effects_.fetches.emplace_back(std::move(fetch)).key.slot = slot_;
  for (Task& task : outbox.tasks) {
    task.slot = slot_;
    task.replica_number = replica_number_;
    effects_.tasks.push_back(std::move(task));
  }
  if (TakesNewcomers()) AdmitNewcomers();
  if (phase_ == kGathering) Report();
  return std::nullopt;
}

absl::Status Server::CheckInvariants() const {
  if (replica_) GW_RETURN_IF_ERROR(replica_->CheckInvariants());
  GW_INVARIANT(generation_ == 0 || replica_->partition().HasAllWeights());
  GW_INVARIANT(phase_ != kTraining || (generation_ == view_.generation() && !loader_));
  GW_INVARIANT(phase_ != kLoading || !replica_->IsBusy());
  GW_INVARIANT(phase_ != kGathering || std::ranges::none_of(members_, &Member::in_view));
  for (const Member& member : members_) {
    const bool put_out = member.state == Member::kDismissed || member.state == Member::kExpelled;
    GW_INVARIANT(!put_out || (member.stream == 0 && !member.has_contributed));
  }
  // Only a relaxed job's view goes on while one of its trainers is replaced.
  GW_INVARIANT(phase_ == kGathering || phase_ == kEnding || TakesNewcomers() ||
               std::ranges::all_of(members_, &Member::in_view));
  return absl::OkStatus();
}

}  // namespace gradwire::pserver
