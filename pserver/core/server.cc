#include "pserver/core/server.h"

#include <algorithm>
#include <bit>

#include "absl/strings/match.h"
#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/process/stop_signals.h"

namespace gradwire::pserver {
namespace {

using v1::PserverMessage;
using v1::TrainerMessage;

// An honest trainer leaves at most one step's values unread, and the answers to one Pull and to a
// few questions.
size_t QueueLimit(const v1::PserverProgram& program) {
  return 3 * (ShardBytes(program) + size_t{512} * program.blocks_size()) + (8 << 20) +
         (program.tables().empty() ? 0 : 2 * kMaxRowBytes);
}

}  // namespace

Server::Server(ServerOptions options, absl::Time now)
    : options_(std::move(options)),
      now_(now),
      roster_(options_.trainers, options_.timeout, now),
      pace_(options_.trainers, now) {}

Effects Server::Accepted(absl::Time now, StreamId stream, std::string peer) {
  now_ = now;
  if (const absl::Status status = roster_.Open(now, stream, std::move(peer)); !status.ok()) {
    Close(stream, status);
  }
  return Flush();
}

Effects Server::Received(absl::Time now, StreamId stream, const Frame& frame) {
  now_ = now;
  if (!roster_.IsOpen(stream)) return {};
  if (const absl::Status status = Handle(stream, frame); !status.ok()) {
    if (!absl::IsUnavailable(status) && !absl::IsDataLoss(status)) {
      effects_.notes.push_back(
          absl::StrCat("refused ", roster_.Describe(stream), ": ", status.message()));
    }
    Close(stream, status);
  }
  return Flush();
}

Effects Server::Closed(absl::Time now, StreamId stream, const absl::Status& status) {
  now_ = now;
  if (!roster_.IsOpen(stream)) return {};
  if (!status.ok()) {
    effects_.notes.push_back(
        absl::StrCat("refused ", roster_.Describe(stream), ": ", status.message()));
  }
  roster_.Remove(now, stream);
  return Flush();
}

Effects Server::TaskDone(absl::Time now, Task task) {
  now_ = now;
  if (task.kind != Task::kWrite) {
    shard_->TaskDone(std::move(task));
  } else if (task.shard == shards_) {
    saver_->TaskDone(task);
  }
  return Flush();
}

Effects Server::Tick(absl::Time now) {
  now_ = now;
  const absl::Duration timeout = roster_.timeout();
  for (const StreamId stream : roster_.Loiterers(now)) {
    Close(stream, absl::UnavailableError("the stream did not join in time"));
  }
  // Half the interval, since a tick may come late.
  const absl::Duration interval =
      std::min(kLongestHeartbeatInterval, timeout / (2 * kHeartbeatsPerTimeout));
  for (Roster::Seat& seat : roster_.seats()) {
    if (now - seat.last_sent >= interval) Send(seat, Heartbeat());
  }
  if (TakesNewcomers()) ExpelOverdue();
  WarnOfStragglers();
  ReportWaiting();
  if (done_at_) {
    if (now - *done_at_ > timeout) Exit(absl::OkStatus(), absl::OkStatus());
  } else if (stop_ && !stop_agreed_ && now - stop_->first > timeout) {
    return Stop(now, stop_->second);
  } else if (const std::string overdue = roster_.Overdue(now); !overdue.empty()) {
    const absl::Status late = generation_ != 0
                                  ? TimedOut(overdue, ", at step ", shard_->steps_done() + 1)
                                  : TimedOut(overdue, ", before step 1");
    // It has been started again after its job's end.
    const bool idle =
        shards_ == 0 && options_.checkpoints && options_.checkpoints->AnyJobHasFinished();
    Leave(idle ? absl::OkStatus() : late,
          absl::StrCat("pserver ", options_.index, ": ", late.message()));
  }
  return Flush();
}

Effects Server::Stop(absl::Time now, absl::string_view signal) {
  now_ = now;
  if (stop_ && now - stop_->first < absl::Seconds(kSignalCopySeconds)) return Flush();
  stopped_ |= !done_at_;
  if (!stop_ && saver_ && started_ && !done_at_ && (job_.rejoins() || !job_.program().relaxed())) {
    effects_.notes.push_back(absl::StrCat("stopping on ", signal, ", once there is a checkpoint"));
    stop_.emplace(now, signal);
    shard_->AskToStop();
    return Flush();
  }
  effects_.notes.push_back(absl::StrCat("stopping on ", signal));
  Leave(absl::OkStatus(),
        absl::StrCat("pserver ", options_.index, " (", options_.endpoints[options_.index],
                     ") was stopped by ", signal));
  return Flush();
}

Effects Server::TrainersAreAlive(absl::Time now) {
  now_ = now;
  for (Roster::Seat& seat : roster_.seats()) {
    if (seat.stream == 0) seat.last_heard = now;
  }
  return Flush();
}

Effects Server::Follow(absl::Time now, const absl::Status& farewell) {
  now_ = now;
  if (farewell.ok()) {
    End();
  } else {
    Exit(absl::OkStatus(), farewell);
  }
  return Flush();
}

absl::Status Server::Handle(StreamId stream, const Frame& frame) {
  TrainerMessage message;
  if (!message.ParseFromString(frame.header)) {
    return Invalid("malformed message: it is not a TrainerMessage");
  }
  const std::optional<uint32_t> trainer = roster_.TrainerOn(stream);
  if (!trainer) {
    if (!message.has_join()) return Invalid("malformed message: a stream must begin with Join");
    return HandleJoin(stream, message.join());
  }
  Roster::Seat& seat = roster_.seats()[*trainer];
  seat.last_heard = now_;
  seat.sent_bytes += frame.size();
  switch (message.body_case()) {
    case TrainerMessage::BODY_NOT_SET:
      return Invalid("malformed message: it has no body that this version knows");
    case TrainerMessage::kJoin:
      return Invalid("malformed message: this stream has joined already");
    case TrainerMessage::kHeartbeat:
      seat.resident_bytes = message.heartbeat().resident_bytes();
      return absl::OkStatus();
    case TrainerMessage::kAbort:
      HandleAbort(*trainer, message.abort());
      return absl::OkStatus();
    case TrainerMessage::kGoodbye:
      HandleGoodbye(*trainer);
      return absl::OkStatus();
    default:
      break;
  }
  const v1::Question& question = message.question();
  absl::Status status = question.has_begin() || question.has_load_state() || question.has_launch()
                            ? HandleFounding(*trainer, question, frame.payload)
                            : HandleStep(*trainer, message, frame.payload);
  if (!absl::IsInvalidArgument(status)) return status;
  const auto* body = TrainerMessage::descriptor()->FindFieldByNumber(message.body_case());
  return Annotate(status, absl::StrCat("malformed ", body->message_type()->name()));
}

absl::Status Server::HandleJoin(StreamId stream, const v1::Join& join) {
  GW_RETURN_IF_ERROR(CheckJoin(join, options_));
  if (join.copy() != options_.copy) return absl::UnavailableError("that copy has ended");
  if (join.boot_id() != 0 && join.boot_id() != options_.boot_id) {
    return absl::DataLossError("it was restarted, and has lost its shard");
  }
  Roster::Seat& seat = roster_.seats()[join.trainer()];
  // Until the job has begun, trainers that have all left bind nobody.
  const bool new_job = generation_ == 0 && roster_.seated() == 0;
  if (absl::Status same = new_job ? absl::OkStatus() : CheckSameJob(join, job_); !same.ok()) {
    if (seat.stream == 0) seat.remark = absl::StrCat("one was refused: ", same.message());
    return same;
  }
  const absl::Duration old_timeout = roster_.timeout();
  GW_ASSIGN_OR_RETURN(const Roster::Seating seating, roster_.Claim(now_, stream, join));
  if (seating.replaced != 0)
    Close(seating.replaced, absl::UnavailableError("a newer stream replaced this one"));
  if (seating.fresh) {
    Attach(join);
  } else if (started_ && std::has_single_bit(++seat.returns)) {
    effects_.notes.push_back(
        absl::StrCat("trainer ", join.trainer(), " has reconnected ", Count(seat.returns, "time")));
  }
  if (new_job) {
    job_ = join;
    effects_.queue_limit = QueueLimit(join.program());
  }
  if (join.traces() && options_.tracer)
    options_.tracer->Start(options_.trainers + options_.endpoints.size());
  if (Traces()) effects_.queue_limit = QueueLimit(join.program()) + kMaxTraceBytes;

  PserverMessage message;
  v1::Welcome& welcome = *message.mutable_welcome();
  welcome.set_protocol(v1::PROTOCOL_VERSION_1);
  welcome.set_boot_id(options_.boot_id);
  welcome.set_incarnation(seat.incarnation);
  welcome.set_timeout_ms(absl::ToInt64Milliseconds(roster_.timeout()));
  Send(seat, Seal(message));
  if (roster_.timeout() < old_timeout) {
    for (Roster::Seat& each : roster_.seats()) Send(each, Heartbeat());
  }
  if (done_at_) {
    SendDone(join.trainer());
  } else if (started_ && seat.standing == Roster::Seat::kMember) {
    SendStarted(seat);
  } else if (!round_ && !seating.fresh) {
    SendRoll(seat);
  }
  return absl::OkStatus();
}

absl::Status Server::HandleStep(uint32_t trainer, const TrainerMessage& message,
                                const Payload& payload) {
  if (message.has_finish() && payload.size() > 0 && Traces()) {
    options_.tracer->Import(payload);
    // Another trainer's Goodbye has come first.
    if (done_at_) SendDone(0);
  }
  if (done_at_) return absl::OkStatus();
  if (!started_ || roster_.seats()[trainer].standing != Roster::Seat::kMember)
    return Invalid("the job has not started");
  if (message.generation() != generation_) {
    return Refused("the message is of generation ", ToHex(message.generation()),
                   " but the shard is of generation ", ToHex(generation_));
  }
  const uint64_t step = message.step();
  const v1::Question& question = message.question();
  if (!message.has_pull() &&
      (!message.has_question() || question.has_claim() || question.has_write_state())) {
    roster_.seats()[trainer].bound = true;
  }
  stop_agreed_ |= message.commit().stop() || question.claim().stop();
  stopped_ |= stop_agreed_;
  switch (message.body_case()) {
    case TrainerMessage::kPush:
      return shard_->Push(trainer, step, message.push(), payload);
    case TrainerMessage::kPushRows:
      return shard_->PushRows(trainer, step, message.push_rows(), payload);
    case TrainerMessage::kCommit: {
      const bool repeats = step != shard_->open_step(trainer) || shard_->HasCommitted(trainer);
      GW_RETURN_IF_ERROR(shard_->Commit(trainer, step, message.commit()));
      if (!repeats && Works(message.commit()))
        pace_.Record(trainer, message.commit().busy_seconds());
      break;
    }
    case TrainerMessage::kGlobalNorm:
      return shard_->SetGlobalNorm(trainer, step, message.global_norm().sum());
    case TrainerMessage::kPull:
      return shard_->Pull(trainer, step, message.pull());
    case TrainerMessage::kQuestion:
      if (!question.has_snapshot() && !question.has_await_written())
        return shard_->Answer(trainer, question, payload);
      return saver_ ? saver_->Ask(trainer, question) : Invalid("the job has no checkpoints");
    default:
      GW_RETURN_IF_ERROR(HandleFinish(trainer, step));
  }
  if (const absl::Status status = CheckNobodyGoesOn(); !status.ok()) Fail(status);
  return absl::OkStatus();
}

absl::Status Server::HandleFinish(uint32_t trainer, uint64_t step) {
  if (step + 1 != shard_->open_step(trainer) || shard_->HasCommitted(trainer)) {
    return Invalid("it ends at step ", step, " while step ", shard_->open_step(trainer),
                   " is open");
  }
  shard_->Leave(trainer);
  std::vector<Roster::Seat>& seats = roster_.seats();
  seats[trainer].last_step = step;
  if (std::all_of(seats.begin(), seats.end(), [](auto& seat) { return seat.last_step; })) End();
  return absl::OkStatus();
}

void Server::End() {
  if (std::exchange(done_at_, done_at_.value_or(now_))) return;
  if (started_ && options_.copy == 0) {
    effects_.notes.push_back(
        (stopped_ ? "the job stopped after " : "the job finished after ") +
        Count(shard_->steps_done(), "step") +
        (job_.program().tables().empty() ? "" : ", with " + shard_->rows().Describe() + " here"));
  }
  for (uint32_t trainer = 0; trainer < options_.trainers; ++trainer) SendDone(trainer);
}

void Server::SendDone(uint32_t trainer) {
  PserverMessage message;
  message.mutable_done();
  Send(roster_.seats()[trainer],
       Seal(message, trainer == 0 && Traces() ? options_.tracer->Export() : Payload()));
}

absl::Status Server::CheckNobodyGoesOn() {
  if (job_.program().relaxed()) return absl::OkStatus();
  std::optional<uint32_t> finished, going_on;
  for (uint32_t trainer = 0; trainer < options_.trainers; ++trainer) {
    if (roster_.seats()[trainer].last_step) finished = trainer;
    if (shard_->HasCommitted(trainer)) going_on = trainer;
  }
  if (!finished || !going_on) return absl::OkStatus();
  return Refused("trainer ", *finished, " has finished, but trainer ", *going_on, " began step ",
                 shard_->open_step(*going_on));
}

void Server::HandleAbort(uint32_t trainer, const v1::Abort& abort) {
  const std::string reason = Printable(abort.reason());
  Roster::Seat& seat = roster_.seats()[trainer];
  if (!done_at_ && (seat.bound || (started_ && abort.started()))) {
    const bool relayed = absl::StartsWith(reason, kEchoPrefix);
    return Fail(Echo(relayed ? reason : absl::StrCat("trainer ", trainer, ": ", reason)));
  }
  seat.remark = reason;
  effects_.notes.push_back(
      absl::StrCat("trainer ", trainer, " left before it had a part in the job"));
  Close(seat.stream, absl::OkStatus());
}

void Server::HandleGoodbye(uint32_t trainer) {
  std::vector<Roster::Seat>& seats = roster_.seats();
  End();
  seats[trainer].said_goodbye = true;
  // Timelines may still come for trainer 0.
  if (trainer != 0 || !Traces()) Close(seats[trainer].stream, absl::OkStatus());
  if (std::all_of(seats.begin(), seats.end(), [](auto& seat) { return seat.said_goodbye; })) {
    Exit(absl::OkStatus(), absl::OkStatus());
  }
}

Frame Server::Seal(PserverMessage message, Payload payload) const {
  message.set_generation(generation_);
  return {message.SerializeAsString(), std::move(payload)};
}

Frame Server::Heartbeat(const std::string& waiting) const {
  PserverMessage message;
  message.mutable_heartbeat()->set_waiting(waiting);
  message.mutable_heartbeat()->set_timeout_ms(absl::ToInt64Milliseconds(roster_.timeout()));
  return Seal(message);
}

void Server::Send(Roster::Seat& seat, const Frame& frame) {
  seat.last_sent = now_;
  if (seat.stream == 0) return;
  seat.received_bytes += frame.size();
  effects_.sends.push_back({seat.stream, frame});
}

void Server::Close(StreamId stream, const absl::Status& status) {
  effects_.closes.push_back({stream, status});
  roster_.Remove(now_, stream);
}

void Server::Exit(const absl::Status& outcome, const absl::Status& for_trainers) {
  for (const StreamId stream : roster_.Streams()) Close(stream, for_trainers);
  effects_.exit = outcome.ok() && stopped_ && options_.fail_if_stopped
                      ? absl::CancelledError("the job was stopped before its end")
                      : outcome;
  effects_.farewell = for_trainers;
}

void Server::Leave(const absl::Status& outcome, const std::string& why) {
  Exit(outcome, done_at_ ? absl::OkStatus() : TimedOut(why));
}

void Server::Fail(const absl::Status& cause) {
  const bool own = !absl::StartsWith(cause.message(), kEchoPrefix);
  Exit(cause,
       absl::AbortedError(own ? absl::StrCat("pserver ", options_.index, ": ", cause.message())
                              : std::string(cause.message())));
}

void Server::Forward(Shard::Output output) {
  if (effects_.exit) return;
  if (!output.failure.ok()) return Fail(output.failure);
  for (Shard::Message& message : output.messages) {
    // The totals stay behind the step's blocks.
    const uint32_t turn = message.header.values().has_totals() ? 0 : message.turn;
    Frame frame = Seal(std::move(message.header), std::move(message.payload));
    frame.turn = turn;
    for (uint32_t i = message.to.value_or(0);
         started_ && i <= message.to.value_or(options_.trainers - 1); ++i) {
      if (Roster::Seat& seat = roster_.seats()[i]; seat.standing == Roster::Seat::kMember)
        Send(seat, frame);
    }
  }
  for (Task& task : output.tasks) {
    task.copy = options_.copy;
    task.shard = shards_;
    effects_.tasks.push_back(std::move(task));
  }
}

Effects Server::Flush() {
  if (shard_) Forward(shard_->TakeOutput());
  if (saver_) Forward(saver_->TakeOutput());
  if (!effects_.exit && !done_at_) ReviewRound();
  return std::exchange(effects_, {});
}

}  // namespace gradwire::pserver
