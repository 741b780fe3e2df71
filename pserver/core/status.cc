// The part of Server that tells an operator how the job is doing.

#include "absl/strings/str_format.h"
#include "common/base/report.h"
#include "pserver/core/server.h"

namespace gradwire::pserver {

v1::PserverStatus Server::Status(absl::Time now) const {
  v1::PserverStatus status;
  status.set_pserver(options_.index);
  status.set_state(done_at_   ? v1::PserverStatus::FINISHED
                   : started_ ? v1::PserverStatus::TRAINING
                              : v1::PserverStatus::WAITING);
  if (generation_ != 0) {
    status.set_step(shard_->steps_done());
    status.set_shard_bytes(ShardBytes(job_.program()));
    for (const v1::TableCount& count : shard_->rows().tables().Count()) {
      v1::TableStatus& table = *status.add_tables();
      table.set_name(job_.program().tables(status.tables_size() - 1).name());
      table.set_rows(count.rows());
      table.set_bytes(count.bytes());
    }
  }
  const std::vector<bool> awaited =
      started_ ? shard_->Awaited() : std::vector<bool>(options_.trainers);
  for (uint32_t id = 0; id < options_.trainers; ++id) {
    const Roster::Seat& seat = roster_.seats()[id];
    v1::TrainerStatus& trainer = *status.add_trainers();
    const bool lost = seat.standing == Roster::Seat::kDismissed;
    trainer.set_state(seat.last_step && !lost ? v1::TrainerStatus::FINISHED
                      : seat.stream != 0      ? v1::TrainerStatus::CONNECTED
                      : seat.instance != 0    ? v1::TrainerStatus::DISCONNECTED
                                              : v1::TrainerStatus::ABSENT);
    trainer.set_address(seat.peer);
    trainer.set_step(job_.program().relaxed() ? pace_[id].steps
                     : seat.instance != 0     ? status.step()
                                              : 0);
    trainer.set_resident_bytes(seat.resident_bytes);
    trainer.set_sent_bytes(seat.sent_bytes);
    trainer.set_received_bytes(seat.received_bytes);
    trainer.set_silent_seconds(absl::ToDoubleSeconds(now - seat.last_heard));
    trainer.set_busy_seconds(pace_[id].seconds);
    trainer.set_straggler(pace_[id].straggler);
    // Even a relaxed job cannot end before one that is not there has returned or been given up.
    trainer.set_awaited(!seat.last_step && !done_at_ &&
                        (awaited[id] || seat.stream == 0 || roster_.AnyHasFinished()));
  }
  return status;
}

void Server::WarnOfStragglers() {
  for (const auto& [trainer, seconds, usual] : pace_.Review(now_)) {
    if (options_.index != 0 || options_.copy != 0) continue;
    effects_.notes.push_back(
        absl::StrFormat("warning: trainer %d (%s) is a straggler: it works for %.1f ms on a step, "
                        "and the others for %.1f ms",
                        trainer, roster_.seats()[trainer].peer, 1e3 * seconds, 1e3 * usual));
  }
}

void Server::ReportWaiting() {
  if (options_.copy != 0 || now_ - waiting_reviewed_ < absl::Milliseconds(250)) return;
  waiting_reviewed_ = now_;
  std::vector<Roster::Seat>& seats = roster_.seats();
  const std::vector<bool> working = started_ ? shard_->Awaited() : std::vector<bool>(seats.size());
  const bool ending = started_ && roster_.AnyHasFinished();
  // The first list that is not empty holds the cause.
  std::vector<std::string> absent, silent, slow;
  std::vector<Roster::Seat*> waiting;
  for (size_t id = 0; id < seats.size(); ++id) {
    Roster::Seat& seat = seats[id];
    if (seat.said_goodbye) continue;
    if (seat.stream == 0) {
      absent.push_back(absl::StrCat(id));
    } else if (now_ - seat.last_heard > kNoticeableSilence) {
      silent.push_back(absl::StrCat(id));
    } else if (!seat.last_step && (working[id] || ending)) {
      slow.push_back(absl::StrCat(id));
    } else {
      waiting.push_back(&seat);
    }
  }
  const auto name = [](const std::vector<std::string>& ids, const char* what) {
    return absl::StrCat(ids.size() == 1 ? "trainer " : "trainers ", ListSome(ids), what);
  };
  const std::string awaited = !absent.empty()   ? name(absent, " to join")
                              : !silent.empty() ? name(silent, " to answer")
                              : !slow.empty()   ? name(slow, " to finish working")
                                                : "";
  const auto line = wait_notice_.Update(now_, awaited, generation_ != 0 ? shard_->steps_done() : 0);
  if (!line) return;
  effects_.notes.push_back(*line);
  if (options_.index != 0) return;
  for (Roster::Seat* seat : waiting) Send(*seat, Heartbeat(*line));
}

}  // namespace gradwire::pserver
