#include "pserver/core/server.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_format.h"
#include "common/base/fingerprint.h"
#include "common/base/invariant.h"
#include "common/base/report.h"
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

bool IsFromCoordinator(const wire::Request& request) {
  return request.has_open_view() || request.has_load_pages() || request.has_activate_view();
}

}  // namespace

Server::Server(Context& context, uint32_t slot)
    : options_(context.options),
      now_(context.now),
      effects_(context.effects),
      slot_(slot),
      members_(options_.trainers, options_.timeout, now_),
      stragglers_(options_.trainers, now_) {}

void Server::Fetched(const absl::StatusOr<Frame>& frame) {
  if (loader_) frame.ok() ? loader_->Fetched(now_, *frame) : loader_->FetchEnded(frame.status());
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
    if (now_ - members_[trainer].last_sent >= interval) SendHeartbeat(trainer);
  }
  if (loader_) loader_->Tick(now_, timeout / 2);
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
  const bool asks = !signal_ && writer_ && phase_ == kTraining;
  if (phase_ != kEnding) signal_ = {signal, now_};
  if (slot_ == 0)
    Note(absl::StrCat("stopping on ", signal, asks ? ", once there is a checkpoint" : ""));
  for (uint32_t trainer = 0; asks && trainer < members_.size(); ++trainer) SendHeartbeat(trainer);
  if (!asks) {
    Withdraw(absl::OkStatus(),
             absl::StrCat("pserver ", options_.index, " (", options_.endpoints[options_.index],
                          ") was stopped by ", signal));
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
  } else if (message.has_join() || message.has_fetch_pages()) {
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

absl::Status Server::HandleJoin(StreamId stream, const std::string& peer, const wire::Join& join) {
  if (join.boot_id() != 0 && join.boot_id() != options_.boot_id)
    return StatusWith(Outcome::kViewEnded, "it was restarted, and has lost its shard");
  const uint32_t trainer = join.trainer();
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
  GW_ASSIGN_OR_RETURN(const bool attached_anew, members_.Claim(now_, stream, peer, join));
  if (old_stream != 0)
    effects_.closes.push_back(
        {old_stream, absl::UnavailableError("a newer stream replaced this one")});
  if (attached_anew) {
    if (writer_) writer_->Forget(trainer);
    if (TakesNewcomers() && !join.ends_view()) {
      replica_->Lose(trainer);
    } else if (phase_ == kLoading || phase_ == kTraining) {
      EndView(absl::StrCat("trainer ", trainer, " has joined anew"));
    }
  } else if (phase_ == kTraining && std::has_single_bit(++member.reconnections)) {
    Note(absl::StrCat("trainer ", trainer, " has reconnected ",
                      Count(member.reconnections, "time")));
  }
  if (new_job) job_ = join;
  if (trainer == 0) *job_.mutable_endpoints() = join.endpoints();
  if (join.traces() && options_.tracer)
    options_.tracer->Start(options_.trainers + options_.endpoints.size());
  effects_.queue_limit = QueueLimit(join.program()) + (Traces() ? kMaxTraceBytes : 0);
  if (!join.program().relaxed())
    effects_.longest_pause = members_.timeout() / kHeartbeatsPerTimeout;

  PserverMessage message;
  wire::Welcome& welcome = *message.mutable_welcome();
  welcome.set_boot_id(options_.boot_id);
  welcome.set_incarnation(member.incarnation);
  welcome.set_timeout_ms(absl::ToInt64Milliseconds(members_.timeout()));
  Send(trainer, FrameOf(message));
  for (uint32_t each = 0; members_.timeout() < old_timeout && each < members_.size(); ++each)
    SendHeartbeat(each);
  // A trainer that has attached anew will be in the next report.
  if (!attached_anew || phase_ == kEnding) SendState(trainer);
  return absl::OkStatus();
}

absl::Status Server::HandleFetch(StreamId stream, const TrainerMessage& message) {
  const wire::FetchPages& fetch = message.fetch_pages();
  wire::ReplicaReport state;
  if (replica_) replica_->Describe(state);
  if (phase_ != kTraining || fetch.boot_id() != options_.boot_id ||
      message.generation() != generation_ || state.newest() != message.step() ||
      state.touched() > message.step() || job_.program().relaxed()) {
    return absl::UnavailableError("it does not have that version");
  }
  const PageSource pages = [this, count = fetch.received(), last = fetch.last_page()]() mutable {
    absl::StatusOr<std::optional<Page>> page = replica_->partition().PageAfter(count++, last);
    if (page.ok()) last = page->value_or(Page()).header;
    return page;
  };
  GW_ASSIGN_OR_RETURN(const PageBatch batch, PageBatch::Read(pages));
  PserverMessage response;
  response.mutable_pages()->set_first(fetch.received());
  Payload payload = batch.Pack(*response.mutable_pages());
  effects_.sends.push_back({stream, FrameOf(std::move(response), std::move(payload))});
  return absl::OkStatus();
}

absl::Status Server::HandleCoordinator(uint32_t trainer, const wire::Request& request,
                                       const Payload& payload) {
  if (trainer != 0) return Invalid("only trainer 0 opens a view");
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
  GW_RETURN_IF_ERROR(CheckOpenView(request, job_, options_));
  if (replica_ && replica_->IsBusy()) return Invalid("it came before the report");
  view.clear_addresses();
  for (const Member& member : members_) view.add_addresses(member.address);
  if (view.origin() != wire::ClusterView::ORIGIN_LIVE) {
    writer_.reset();
    loader_.reset();
    replica_.reset();
    generation_ = 0;
    ++replica_number_;
    replica_ = std::make_unique<Replica>(job_.program(), TableMemory(job_, options_),
                                         options_.buffers, view, PartitionOf(job_) == 0, outbox_);
    replica_->partition().tables().UseThreads({options_.helpers});
    loader_ = std::make_unique<PartitionLoader>(replica_->partition(), request, job_, options_,
                                                now_, outbox_);
  } else if (view.generation() != generation_ || view.generation() != report_.generation() ||
             view.version() < report_.oldest() || view.version() > report_.newest()) {
    return Invalid("the replica has no version ", view.version(), " of that generation");
  }
  phase_ = kLoading;
  view_ = std::move(view);
  report_.set_members(0);
  for (Member& member : members_) member.state = Member::kWorking;
  return absl::OkStatus();
}

absl::Status Server::ActivateView() {
  if (open_request_ || !replica_->partition().HasAllWeights() || (loader_ && !loader_->result()))
    return Invalid("the replica is not whole");
  phase_ = kTraining;
  generation_ = view_.generation();
  loader_.reset();
  replica_->BeginView(view_);
  if (!writer_ && options_.checkpoints) {
    const CheckpointWriter::Destination destination{*options_.checkpoints, PartitionOf(job_),
                                                    generation_, options_.boot_id};
    writer_ = std::make_unique<CheckpointWriter>(replica_->partition(), destination, outbox_);
  }
  Note(absl::StrCat("holding ", Count(job_.program().blocks_size(), "block"), " (",
                    FormatBytes(DenseBytes(job_.program())), ") for ",
                    Count(options_.trainers, "trainer"),
                    slot_ > 0 ? absl::StrCat(", as a replica of pserver ", PartitionOf(job_)) : "",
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
  member.has_contributed = false;
  if (writer_) writer_->Forget(trainer);
  Close(trainer, StatusWith(Outcome::kViewEnded, why));
}

void Server::AdmitNewcomers() {
  for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) {
    if (members_[trainer].state != Member::kWaiting || replica_->IsBusy(trainer)) continue;
    replica_->Admit(trainer, view_);
    members_[trainer].state = Member::kWorking;
    view_.set_origin(wire::ClusterView::ORIGIN_LIVE);
    Note(
        absl::StrCat("trainer ", trainer, " has joined anew, after step ", replica_->steps_done()));
    SendState(trainer);
  }
}

void Server::ExpelOverdue() {
  // Trainer 0 cannot be done without, since it has the job's results to write.
  for (uint32_t trainer = 1; phase_ == kTraining && trainer < members_.size(); ++trainer) {
    if (!members_.IsOverdue(now_, members_[trainer])) continue;
    Note(absl::StrCat("trainer ", trainer, " (", members_[trainer].peer,
                      ") is lost; the others take its batches"));
    Dismiss(trainer, Member::kExpelled, "it was silent for too long");
    replica_->Lose(trainer);
    if (std::ranges::none_of(members_, &Member::has_work)) EndJob();
  }
}

void Server::Report() {
  const uint64_t members = replica_ && replica_->IsBusy() ? 0 : members_.Digest(true);
  if (members == report_.members()) return;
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
    // Another trainer's Goodbye has come first, so trainer 0 has not had this timeline.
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
    return writer_ ? writer_->HandleRequest(trainer, request)
                   : Invalid("the job has no checkpoints");
  if (message.has_request()) return replica_->HandleRequest(trainer, request, payload);
  if (message.has_finish()) return HandleFinish(trainer, message.step());
  GW_ASSIGN_OR_RETURN(const bool committed, replica_->HandleStep(trainer, message, payload));
  if (!committed) return absl::OkStatus();
  if (Works(message.commit())) stragglers_.Record(trainer, message.commit().busy_seconds());
  CheckNobodyGoesOn();
  return absl::OkStatus();
}

absl::Status Server::HandleFinish(uint32_t trainer, uint64_t step) {
  const StepAggregator& open = replica_->open_step(trainer);
  if (step + 1 != open.step() || open.HasCommitted(trainer))
    return Invalid("it ends at step ", step, " while step ", open.step(), " is open");
  replica_->Leave(trainer);
  members_[trainer].state = Member::kFinished;
  std::ranges::none_of(members_, &Member::has_work) ? EndJob() : CheckNobodyGoesOn();
  return absl::OkStatus();
}

void Server::CheckNobodyGoesOn() {
  const auto finished = std::ranges::find(members_, Member::kFinished, &Member::state);
  if (job_.program().relaxed() || finished == members_.end()) return;
  for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) {
    if (const StepAggregator& open = replica_->open_step(trainer); open.HasCommitted(trainer)) {
      return Fail(Refused("trainer ", finished - members_.begin(), " has finished, but trainer ",
                          trainer, " began step ", open.step()));
    }
  }
}

void Server::HandleAbort(uint32_t trainer, const wire::Abort& abort) {
  const std::string reason = Printable(abort.reason());
  Member& member = members_[trainer];
  if (phase_ != kEnding && (member.has_contributed || (phase_ == kTraining && abort.started()))) {
    return Fail(abort.relayed() ? StatusWith(Outcome::kPeerFailed, reason)
                                : PeerFailed(absl::StrCat("trainer ", trainer, ": ", reason)));
  }
  member.remark = reason;
  Note(absl::StrCat("trainer ", trainer, " left before it had a part in the job"));
  Close(trainer, absl::OkStatus());
}

void Server::HandleGoodbye(uint32_t trainer) {
  EndJob();
  members_[trainer].state = Member::kDeparted;
  // Timelines may still come for trainer 0.
  if (trainer != 0 || !Traces()) Close(trainer, absl::OkStatus());
  if (std::ranges::all_of(members_, &Member::is_gone)) ExitNow({});
}

void Server::EndJob() {
  if (phase_ == kEnding) return;
  if (phase_ == kTraining && slot_ == 0) Note(DescribeEnd(*replica_, stopped()));
  phase_ = kEnding;
  ended_at_ = now_;
  for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) SendState(trainer);
}

void Server::ExitNow(const Exit& exit) {
  if (exit_) return;
  for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) Close(trainer, exit.farewell);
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
  return generation_ != 0 ? std::optional(SlotsOf(job_, options_)) : std::nullopt;
}

JobState Server::StateAt(absl::Time now) const {
  const auto state = phase_ == kEnding     ? v1::PserverStatus::FINISHED
                     : phase_ == kTraining ? v1::PserverStatus::TRAINING
                                           : v1::PserverStatus::WAITING;
  return {now, state, members_, stragglers_, generation_ != 0 ? replica_.get() : nullptr};
}

void Server::TellOperators() {
  if (slot_ != 0) return;
  // Pserver 0 speaks for all about stragglers, and to the trainers.
  const bool speaks = options_.index == 0;
  for (const auto& [trainer, seconds, usual] : stragglers_.Review(now_)) {
    if (!speaks) continue;
    Note(
        absl::StrFormat("warning: trainer %d (%s) is a straggler: it works for %.1f ms on a step, "
                        "and the others for %.1f ms",
                        trainer, members_[trainer].peer, 1e3 * seconds, 1e3 * usual));
  }
  const Holdup holdup = FindHoldup(StateAt(now_));
  const uint64_t steps = generation_ != 0 ? replica_->steps_done() : 0;
  const std::optional<std::string> line = wait_notice_.Update(now_, holdup.awaited, steps);
  if (!line) return;
  Note(*line);
  for (const uint32_t trainer : holdup.waiting) {
    if (speaks) SendHeartbeat(trainer, *line);
  }
}

Frame Server::FrameOf(PserverMessage message, Payload payload) const {
  message.set_generation(generation_);
  message.set_stop_requested(signal_.has_value());
  if (const auto step = phase_ == kTraining ? replica_->stop_after() : std::nullopt)
    message.set_stop_after(*step);
  return {message.SerializeAsString(), std::move(payload)};
}

void Server::Send(uint32_t trainer, const Frame& frame) {
  Member& member = members_[trainer];
  member.last_sent = now_;
  if (member.stream == 0) return;
  member.received_bytes += frame.size();
  effects_.sends.push_back({member.stream, frame});
}

void Server::SendHeartbeat(uint32_t trainer, const std::string& waiting) {
  PserverMessage message;
  message.mutable_heartbeat()->set_waiting(waiting);
  message.mutable_heartbeat()->set_timeout_ms(absl::ToInt64Milliseconds(members_.timeout()));
  Send(trainer, FrameOf(message));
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
  if (open_request_ && (!loader_ || loader_->result())) {
    outbox_.Respond(0, *open_request_,
                    loader_ ? loader_->result().value_or(wire::Response()) : wire::Response());
    open_request_.reset();
  }
  Outbox outbox = std::exchange(outbox_, {});
  if (!outbox.failure.ok()) Fail(outbox.failure);
  if (exit_) return exit_;

  for (Outbox::Message& message : outbox.messages) {
    // The totals must stay behind the step's blocks.
    const uint32_t turn = message.header.values().has_totals() ? 0 : message.turn;
    Frame frame = FrameOf(std::move(message.header), std::move(message.payload));
    frame.turn = turn;
    for (uint32_t i = message.to.value_or(0); i <= message.to.value_or(members_.size() - 1); ++i) {
      if (members_[i].in_view()) Send(i, frame);
    }
  }
  for (Fetch& fetch : outbox.fetches) effects_.fetches.emplace_back(std::move(fetch)).slot = slot_;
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
