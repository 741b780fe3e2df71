// The part of Server that begins and ends rounds.

#include "common/base/report.h"
#include "pserver/core/server.h"

namespace gradwire::pserver {

using Seat = Roster::Seat;

void Server::Attach(const v1::Join& join) {
  const uint32_t trainer = join.trainer();
  Seat& seat = roster_.seats()[trainer];
  seat.standing = Seat::kFresh;
  seat.address = join.address();
  seat.bound = seat.said_goodbye = false;
  seat.last_step.reset();
  if (saver_) saver_->Forget(trainer);
  if (!round_ || done_at_) return;
  if (TakesNewcomers() && !join.ends_round()) return shard_->Lose(trainer);
  EndRound(absl::StrCat("trainer ", trainer, " has joined anew"));
}

void Server::EndRound(const std::string& why) {
  if (started_ && options_.copy == 0)
    effects_.notes.push_back(absl::StrCat(why, ", after step ", shard_->steps_done()));
  round_.reset();
  started_ = false;
  for (uint32_t trainer = 0; trainer < options_.trainers; ++trainer) {
    Seat& seat = roster_.seats()[trainer];
    if (seat.standing == Seat::kMember) Dismiss(trainer, why);
    seat.last_step.reset();
    seat.said_goodbye = false;
  }
}

void Server::Dismiss(uint32_t trainer, const std::string& why) {
  Seat& seat = roster_.seats()[trainer];
  seat.standing = Seat::kDismissed;
  seat.bound = false;
  if (saver_) saver_->Forget(trainer);
  if (seat.stream != 0) Close(seat.stream, absl::DataLossError(why));
}

void Server::ExpelOverdue() {
  if (now_ - refreshes_woken_ > std::min(absl::Milliseconds(250), roster_.timeout())) {
    refreshes_woken_ = now_;
    shard_->WakeRefreshes();
  }
  // Trainer 0 has the job's results to write.
  for (uint32_t trainer = 1; !done_at_ && trainer < options_.trainers; ++trainer) {
    Seat& seat = roster_.seats()[trainer];
    if (!roster_.IsOverdue(now_, seat)) continue;
    effects_.notes.push_back(absl::StrCat("trainer ", trainer, " (", seat.peer,
                                          ") is lost; the others take its batches"));
    Dismiss(trainer, "it was silent for too long");
    seat.last_step = 0;
    seat.said_goodbye = true;
    shard_->Lose(trainer);
    const std::vector<Seat>& seats = roster_.seats();
    if (std::all_of(seats.begin(), seats.end(), [](auto& each) { return each.last_step; })) End();
  }
}

void Server::ReviewRound() {
  std::vector<Seat>& seats = roster_.seats();
  for (uint32_t trainer = 0; round_ && TakesNewcomers() && trainer < seats.size(); ++trainer) {
    if (seats[trainer].standing != Seat::kFresh || shard_->IsBusy(trainer)) continue;
    shard_->Rewind(trainer, round_->started().version());
    seats[trainer].standing = Seat::kMember;
    round_->mutable_started()->set_initial(false);
    effects_.notes.push_back(
        absl::StrCat("trainer ", trainer, " has joined anew, after step ", shard_->steps_done()));
    SendStarted(seats[trainer]);
  }
  if (round_) return;
  uint64_t members = roster_.Members(true);
  for (uint32_t trainer = 0; shard_ && trainer < seats.size(); ++trainer) {
    if (shard_->IsBusy(trainer)) members = 0;
  }
  if (members == roll_.members()) return;
  roll_.set_turn(roll_.turn() + 1);
  roll_.set_members(members);
  roll_.set_generation(job_.program().relaxed() ? 0 : generation_);
  if (shard_) shard_->Describe(roll_);
  for (Seat& seat : seats) SendRoll(seat);
}

absl::Status Server::HandleFounding(uint32_t trainer, const v1::Question& question,
                                    const Payload& payload) {
  if (trainer != 0) return Invalid("only trainer 0 begins a round");
  if (done_at_) return absl::OkStatus();
  if (question.has_begin()) {
    if (!round_) GW_RETURN_IF_ERROR(HandleBegin(question.begin()));
  } else if (!round_) {
    return Invalid("no round has begun");
  } else if (!started_ && question.has_launch()) {
    GW_RETURN_IF_ERROR(HandleLaunch());
  } else if (!started_) {
    if (round_->resumes()) return Invalid("a round that resumes loads nothing");
    GW_RETURN_IF_ERROR(shard_->WriteState(question.load_state(), payload));
  }
  v1::PserverMessage message;
  message.mutable_answer()->set_ticket(question.ticket());
  Send(roster_.seats()[0], Seal(message));
  return absl::OkStatus();
}

absl::Status Server::HandleBegin(const v1::Begin& begin) {
  const v1::Started& start = begin.started();
  if (begin.generation() == 0) return Invalid("it names no generation");
  if ((start.version() | start.steps()) >> 48) return Invalid("it begins after too many steps");
  if (start.round() == 0 || start.round() != roster_.Members(false)) {
    return absl::DataLossError("the trainers have changed since its roll");
  }
  for (uint32_t trainer = 0; shard_ && trainer < options_.trainers; ++trainer) {
    if (shard_->IsBusy(trainer)) return Invalid("it came before the roll");
  }
  const std::optional<CheckpointFolder>& folder = options_.checkpoints;
  if (folder.has_value() != (begin.mark() != 0)) {
    return Refused("--checkpoint_dir is set on the ",
                   folder ? "pserver but not on the trainer" : "trainer but not on the pserver");
  }
  const absl::StatusOr<bool> shared =
      folder ? folder->Has(CheckpointFolder::MarkName(begin.mark())) : true;
  if (!shared.ok()) return Refused("--checkpoint_dir: ", shared.status().message());
  if (!*shared) {
    return Refused("its --checkpoint_dir=", folder->path(),
                   " is not the same folder as trainer 0's; all must share one");
  }
  if (begin.resumes()) {
    if (begin.generation() != generation_ || begin.generation() != roll_.generation() ||
        start.version() < roll_.oldest() || start.version() > roll_.newest()) {
      return Invalid("the shard has no version ", start.version(), " of that generation");
    }
  } else {
    saver_.reset();
    shard_.reset();
    shard_ = std::make_unique<Shard>(job_, options_, start);
    ++shards_;
    generation_ = 0;
  }
  round_ = begin;
  roll_.set_members(0);
  round_->mutable_started()->clear_addresses();
  for (Seat& seat : roster_.seats()) {
    seat.standing = Seat::kMember;
    round_->mutable_started()->add_addresses(seat.address);
  }
  return absl::OkStatus();
}

absl::Status Server::HandleLaunch() {
  if (!round_ || !shard_->HasAllWeights()) return Invalid("some blocks have no weights");
  const v1::Started& start = round_->started();
  for (uint32_t trainer = 0; trainer < (job_.program().relaxed() ? options_.trainers : 1);
       ++trainer) {
    shard_->Rewind(trainer, start.version());
  }
  generation_ = round_->generation();
  if (!saver_ && options_.checkpoints)
    saver_ = std::make_unique<Saver>(*shard_, *options_.checkpoints, options_, generation_);
  if (stop_) shard_->AskToStop();
  stopped_ = stop_.has_value();
  stop_agreed_ = false;
  started_ = true;
  effects_.notes.push_back(absl::StrCat(
      "holding ", Count(job_.program().blocks_size(), "block"), " (",
      FormatBytes(ShardBytes(job_.program())), ") for ", Count(options_.trainers, "trainer"),
      options_.copy > 0 ? absl::StrCat(", as a replica of pserver ", options_.place().pserver) : "",
      start.steps() > 0 ? absl::StrCat(", from step ", start.steps()) : ""));
  for (Seat& seat : roster_.seats()) SendStarted(seat);
  return absl::OkStatus();
}

void Server::SendStarted(Seat& seat) {
  v1::PserverMessage message;
  if (round_) *message.mutable_started() = round_->started();
  Send(seat, Seal(message));
}

void Server::SendRoll(Seat& seat) {
  v1::PserverMessage message;
  *message.mutable_roll() = roll_;
  Send(seat, Seal(message));
}

}  // namespace gradwire::pserver
