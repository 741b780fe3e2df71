#include "collective/run.h"

#include <algorithm>

namespace gradwire::collective {

bool Run::Lacks(int member) const {
  if (transfer) return transfer->Awaits(member);
  return follows_hub() && !announces[kHub] ? member == kHub : !announces[member];
}

bool Run::Awaits(int member) const {
  if (transfer || !follows_hub()) return Lacks(member);
  return member == kHub && !has_all_from_hub;
}

bool Run::AwaitsAnyone() const {
  for (size_t i = 0; i < announces.size(); ++i) {
    if (Awaits(i)) return true;
  }
  return false;
}

std::string Run::WhoDidWhat() const {
  std::vector<int> ranks;
  std::vector<std::string> doing;
  for (size_t i = 0; i < announces.size(); ++i) {
    if (!announces[i] && !Lacks(i)) continue;
    ranks.push_back(operation->members[i]);
    doing.push_back(announces[i] ? Describe(*announces[i]) : "has not made the call");
  }
  return ListByRank(ranks, doing);
}

absl::Status Run::TakeAnnouncement(int member, wire::PeerMessage& message, Payload payload) {
  if (follows_hub() != message.has_summary() || (follows_hub() && member != kHub))
    return Invalid("it sent an announcement that was not expected");
  parts[member] = std::move(payload);
  if (!follows_hub()) {
    announces[member].reset(message.release_announce());
    return absl::OkStatus();
  }
  GW_ASSIGN_OR_RETURN(Announcements all, ReadSummary(message.summary(), announces.size()));
  // This member's arrays have the sizes that it has announced itself, whatever the hub says.
  const std::shared_ptr<const Announce> own = announces[me];
  has_all_from_hub = std::ranges::count(all, nullptr) == 0;
  announces = std::move(all);
  announces[me] = own;
  return absl::OkStatus();
}

std::shared_ptr<const void> Run::NewLoan(const Payload& bytes) const {
  ++*loans;
  return {loans.get(), [count = loans, bytes](const void*) { --*count; }};
}

}  // namespace gradwire::collective
