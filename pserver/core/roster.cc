#include "pserver/core/roster.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/base/random.h"

namespace gradwire::pserver {

Roster::Roster(uint32_t trainers, absl::Duration timeout, absl::Time now)
    : own_timeout_(timeout), seats_(trainers, Seat{.last_heard = now}) {}

absl::Status Roster::Open(absl::Time now, StreamId stream, std::string peer) {
  constexpr size_t kSpareStreams = 32;
  streams_[stream] = {std::move(peer), now};
  if (streams_.size() <= seats_.size() + kSpareStreams) return absl::OkStatus();
  return absl::UnavailableError("too many streams are waiting to join");
}

std::optional<uint32_t> Roster::TrainerOn(StreamId stream) const {
  const auto found = streams_.find(stream);
  return found == streams_.end() ? std::nullopt : found->second.trainer;
}

std::string Roster::Describe(StreamId stream) const {
  const Connection& connection = streams_.at(stream);
  if (!connection.trainer) return connection.peer;
  return absl::StrCat("trainer ", *connection.trainer, " (", connection.peer, ")");
}

void Roster::Remove(absl::Time now, StreamId stream) {
  if (const std::optional<uint32_t> trainer = TrainerOn(stream)) {
    Seat& seat = seats_[*trainer];
    seat.stream = 0;
    if (!seat.bound) {
      seat.timeout = absl::InfiniteDuration();
      seat.last_heard = now;
    }
  }
  streams_.erase(stream);
}

absl::Status Roster::Challenge(absl::Time now, const v1::Join& join) {
  Seat& seat = seats_[join.trainer()];
  if (now - seat.last_heard > timeout() / 2) return absl::OkStatus();
  if (std::exchange(seat.rival, join.instance()) != join.instance()) seat.rival_since = now;
  // A dead process's last messages may still be arriving, or its machine may have gone silent.
  const bool alive = seat.last_heard - seat.rival_since > std::min(absl::Seconds(1), timeout() / 4);
  return {
      alive ? absl::StatusCode::kAlreadyExists : absl::StatusCode::kUnavailable,
      absl::StrCat("trainer id ", join.trainer(), " is taken by a live trainer at ", seat.peer)};
}

absl::StatusOr<Roster::Seating> Roster::Claim(absl::Time now, StreamId stream,
                                              const v1::Join& join) {
  Seat& seat = seats_[join.trainer()];
  const bool newcomer = seat.instance != join.instance();
  const bool fresh = newcomer || join.attachment() > seat.attachment;
  if (newcomer && join.incarnation() != 0) {
    return absl::PermissionDeniedError(
        absl::StrCat("a newer process has taken trainer id ", join.trainer()));
  }
  if (newcomer && seat.stream != 0) GW_RETURN_IF_ERROR(Challenge(now, join));
  if (!fresh && (join.attachment() < seat.attachment || seat.standing == Seat::kDismissed)) {
    return absl::DataLossError("its round is over");
  }

  const absl::Duration old_timeout = timeout();
  const StreamId replaced = std::exchange(seat.stream, stream);
  if (replaced != 0) streams_.at(replaced).trainer.reset();
  Connection& connection = streams_.at(stream);
  connection.trainer = join.trainer();
  seat.instance = join.instance();
  seat.attachment = join.attachment();
  seat.incarnation += newcomer;
  seat.peer = connection.peer;
  seat.timeout = absl::Milliseconds(join.timeout_ms());
  seat.last_heard = now;
  seat.remark.clear();
  for (Seat& other : seats_) {
    // Trainers may arrive one timeout apart, and need time to hear of a shorter timeout.
    if ((newcomer && other.stream == 0) || timeout() < old_timeout) other.last_heard = now;
  }
  return Seating{replaced, fresh};
}

uint64_t Roster::Members(bool connected) const {
  uint64_t hash = 0;
  for (const Seat& seat : seats_) {
    if (seat.instance == 0 || seat.standing != Seat::kFresh || (connected && seat.stream == 0))
      return 0;
    hash = RandomAt(RandomAt(hash, seat.instance), seat.attachment);
  }
  return hash | 1;
}

absl::Duration Roster::timeout() const {
  absl::Duration shortest = own_timeout_;
  for (const Seat& seat : seats_) shortest = std::min(shortest, seat.timeout);
  return shortest;
}

size_t Roster::seated() const {
  return std::count_if(seats_.begin(), seats_.end(), [](const Seat& s) { return s.stream != 0; });
}

bool Roster::AnyHasFinished() const {
  return std::any_of(seats_.begin(), seats_.end(),
                     [](const Seat& s) { return s.last_step && s.standing == Seat::kMember; });
}

std::vector<StreamId> Roster::Streams() const {
  std::vector<StreamId> ids;
  ids.reserve(streams_.size());
  for (const auto& [id, connection] : streams_) ids.push_back(id);
  return ids;
}

std::vector<StreamId> Roster::Loiterers(absl::Time now) const {
  const absl::Time limit = now - timeout();
  std::vector<StreamId> ids;
  for (const auto& [id, connection] : streams_) {
    if (!connection.trainer && connection.opened < limit) ids.push_back(id);
  }
  return ids;
}

std::string Roster::Overdue(absl::Time now) const {
  const absl::Duration patience = timeout();
  const std::string time = absl::FormatDuration(patience);
  std::vector<std::string> overdue;
  for (size_t i = 0; i < seats_.size() && overdue.size() < 8; ++i) {
    const Seat& seat = seats_[i];
    if (seat.last_step || now - seat.last_heard <= patience) continue;
    std::string text = absl::StrCat("trainer ", i);
    if (seat.stream != 0) {
      absl::StrAppend(&text, " (", seat.peer, ") has been silent for ", time);
    } else if (seat.instance != 0) {
      absl::StrAppend(&text, " (", seat.peer, ") disconnected and did not return within ", time);
    } else {
      absl::StrAppend(&text, " did not join within ", time);
    }
    if (!seat.remark.empty()) absl::StrAppend(&text, " (", seat.remark, ")");
    overdue.push_back(std::move(text));
  }
  return absl::StrJoin(overdue, "; ");
}

}  // namespace gradwire::pserver
