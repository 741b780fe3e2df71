#include "pserver/core/lobby.h"

#include <algorithm>

#include "common/base/report.h"
#include "common/plan/limits.h"
#include "common/process/wait_notice.h"

namespace gradwire::pserver {

uint32_t Lobby::OfferId(absl::Time now, const Membership& members, bool has_begun) {
  std::erase_if(offers_, [&](const auto& offer) { return now - offer.second > members.timeout(); });
  for (uint32_t id = 0;; ++id) {
    const auto member = std::ranges::find(members, id, &Member::id);
    const bool taken = member != members.end() && (has_begun || member->instance != 0);
    if (!taken && !candidates.contains(id) && offers_.emplace(id, now).second) return id;
  }
}

absl::Status Lobby::CheckRoom(const wire::Join& join, const Membership& members) const {
  const size_t others = members.size() + candidates.size() - candidates.count(join.trainer());
  if (!IsElastic(join))
    return Invalid("there is no trainer ", join.trainer(), " among ", members.size());
  if (join.slices() != 0 && others >= join.slices())
    return Refused("the job has a trainer for each of its ", Count(join.slices(), "slice"),
                   " already");
  if (others >= kMaxTrainers) return Refused("a job has at most ", kMaxTrainers, " trainers");
  return absl::OkStatus();
}

void Lobby::Take(absl::Time now, const wire::Resize& request, Membership& members,
                 wire::ResizeAnswer& answer) {
  if (!request.pservers().empty()) pservers_ = request.pservers();
  // The stream of a trainer whose machine has lost its power stays open.
  const auto is_absent = [&](const Member& member) {
    return member.stream == 0 ||
           now - member.last_heard > std::min(kNoticeableSilence, members.timeout() / 2);
  };
  // The lead cannot be given up, since only it can write the next roster.
  for (uint32_t rank = 1; rank < members.size(); ++rank) {
    Member& member = members[rank];
    const bool named = std::ranges::count(request.lost(), member.id) > 0;
    if (named && !is_absent(member)) answer.add_alive(member.id);
    if ((named || (member.leaving && request.has_trainers())) && is_absent(member))
      member.lost = true;
  }
  if (!request.has_trainers()) return;
  const auto stays = [](const Member& member) { return !member.leaving && !member.lost; };
  size_t count = std::ranges::count_if(members, stays);
  // Those that are not there go first, and then those that have joined last.
  for (const bool absent : {true, false}) {
    for (auto member = members.end(); count > request.trainers() && --member != members.begin();) {
      if (!stays(*member) || is_absent(*member) != absent) continue;
      (absent ? member->lost : member->leaving) = true;
      --count;
    }
  }
}

wire::Changes Lobby::Describe(const Membership& members, bool steps_go_on) const {
  wire::Changes changes;
  for (const auto& [id, candidate] : candidates) changes.add_joining(id);
  *changes.mutable_pservers() = pservers_;
  changes.set_all_paused(members[0].paused && std::ranges::all_of(members, [](const Member& each) {
                           return each.paused || each.state == Member::kExpelled;
                         }));
  for (const Member& member : members) {
    // A trainer that a relaxed job has given up would hold up the next view.
    const bool missing = member.state == Member::kExpelled && changes.all_paused();
    if ((member.leaving && !member.lost) || missing || (member.lost && steps_go_on)) {
      changes.add_leaving(member.id);
    } else if (member.lost && member.has_work()) {
      changes.add_lost(member.id);
    }
  }
  return changes;
}

void CheckResize(const wire::Resize& request, const wire::Join& job, bool keeps_gradient,
                 wire::ResizeAnswer& answer) {
  const auto refuse = [&answer](const std::string& why, bool needs_restart) {
    if (!answer.refusal().empty()) return;
    answer.set_refusal(why);
    answer.set_needs_restart(needs_restart);
  };
  const uint32_t trainers = job.roster().trainers_size(), copies = job.roster().layout().copies();
  if (!request.pservers().empty() && uint32_t(request.pservers_size()) < copies)
    refuse(absl::StrCat("--replicas=", copies, " needs at least as many pservers"), false);
  if (job.slices() != 0 && request.trainers() > job.slices())
    refuse(absl::StrCat("--slices=", job.slices(), " allows at most as many trainers"), false);
  const bool changes_trainers =
      (request.has_trainers() && request.trainers() != trainers) || !request.lost().empty();
  if (changes_trainers && !IsElastic(job)) {
    refuse(!job.replayable()     ? "a script changes its trainers only through its checkpoint"
           : job.program().geo() ? "a geo job needs --slices to change its trainers"
                                 : "a sync job needs --slices to change its trainers, since its "
                                   "result would otherwise change with them",
           !job.replayable());
  }
  if (!request.pservers().empty() && !job.replayable() &&
      (job.program().relaxed() || keeps_gradient)) {
    refuse(absl::StrCat(
               "a script ",
               keeps_gradient ? "that reads its gradients after each step" : "in async or ssp",
               " changes its pservers only through its checkpoint"),
           true);
  }
}

}  // namespace gradwire::pserver
