#include "pserver/core/membership.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/base/outcome.h"
#include "common/base/random.h"

namespace gradwire::pserver {

Membership::Membership(const wire::Roster& roster, absl::Duration timeout, absl::Time now)
    : own_timeout_(timeout) {
  Reform(roster, now);
}

void Membership::Reform(const wire::Roster& roster, absl::Time now) {
  const std::vector<Member> old = std::exchange(members_, {});
  for (const uint32_t id : roster.trainers()) {
    const auto known = std::ranges::find(old, id, &Member::id);
    Member& member = members_.emplace_back(known == old.end() ? Member{id} : *known);
    member.state = member.instance != 0 ? Member::kDismissed : Member::kWaiting;
    member.leaving = false;
    member.last_heard = now;
  }
}

void Membership::Disconnect(absl::Time now, uint32_t trainer) {
  Member& member = members_[trainer];
  member.stream = 0;
  if (member.has_contributed) return;
  // Its id is as good as free, so the wait is that for any trainer that has not come yet.
  member.timeout = absl::InfiniteDuration();
  member.last_heard = now;
}

absl::Status Membership::Challenge(absl::Time now, Member& member, const wire::Join& join) {
  if (now - member.last_heard > timeout() / 2) return absl::OkStatus();
  if (std::exchange(member.rival, join.instance()) != join.instance()) member.rival_since = now;
  // A dead process's last messages may still be arriving, or its machine may have gone silent.
  const bool alive =
      member.last_heard - member.rival_since > std::min(absl::Seconds(1), timeout() / 4);
  return {
      alive ? absl::StatusCode::kAlreadyExists : absl::StatusCode::kUnavailable,
      absl::StrCat("trainer id ", join.trainer(), " is taken by a live trainer at ", member.peer)};
}

absl::StatusOr<bool> Membership::Claim(absl::Time now, uint32_t trainer, StreamId stream,
                                       const std::string& peer, const wire::Join& join) {
  Member& member = members_[trainer];
  const bool newcomer = member.instance != join.instance();
  const bool anew = newcomer || join.attachment() > member.attachment;
  if (newcomer && join.incarnation() != 0) {
    return StatusWith(Outcome::kReplaced,
                      absl::StrCat("a newer process has taken trainer id ", join.trainer()));
  }
  if (newcomer && member.stream != 0) GW_RETURN_IF_ERROR(Challenge(now, member, join));
  if (!anew && (join.attachment() < member.attachment || member.state == Member::kDismissed ||
                member.state == Member::kExpelled)) {
    return StatusWith(Outcome::kViewEnded, "its view of the cluster has ended");
  }

  const absl::Duration old_timeout = timeout();
  member.stream = stream;
  member.instance = join.instance();
  member.attachment = join.attachment();
  member.incarnation += newcomer;
  member.peer = peer;
  member.timeout = absl::Milliseconds(join.timeout_ms());
  member.last_heard = now;
  member.remark.clear();
  member.lost = false;
  for (Member& other : members_) {
    // Trainers may arrive one timeout apart, and need time to hear of a shorter timeout.
    if ((newcomer && other.stream == 0) || timeout() < old_timeout) other.last_heard = now;
  }
  if (anew) {
    member.state = Member::kWaiting;
    member.has_contributed = member.paused = false;
    member.leaving &= !newcomer;
    member.continues = join.continues();
    member.address = join.address();
  }
  return anew;
}

uint64_t Membership::Digest(bool connected) const {
  uint64_t hash = 0;
  for (const Member& member : members_) {
    if (member.instance == 0 || member.state != Member::kWaiting ||
        (connected && member.stream == 0))
      return 0;
    hash = RandomAt(RandomAt(hash, member.instance), member.attachment);
  }
  return hash | 1;
}

absl::Duration Membership::timeout() const {
  absl::Duration shortest = own_timeout_;
  for (const Member& member : members_) shortest = std::min(shortest, member.timeout);
  return shortest;
}

std::string Membership::Overdue(absl::Time now) const {
  const absl::Duration patience = timeout();
  const std::string time = absl::FormatDuration(patience);
  std::vector<std::string> overdue;
  for (size_t i = 0; i < members_.size() && overdue.size() < 8; ++i) {
    const Member& member = members_[i];
    if (!member.has_work() || now - member.last_heard <= patience) continue;
    std::string text = absl::StrCat("trainer ", member.id);
    if (member.stream != 0) {
      absl::StrAppend(&text, " (", member.peer, ") has been silent for ", time);
    } else if (member.instance != 0) {
      absl::StrAppend(&text, " (", member.peer, ") disconnected and did not return within ", time);
    } else {
      absl::StrAppend(&text, " did not join within ", time);
    }
    if (!member.remark.empty()) absl::StrAppend(&text, " (", member.remark, ")");
    overdue.push_back(std::move(text));
  }
  return absl::StrJoin(overdue, "; ");
}

}  // namespace gradwire::pserver
