#include "trainer/coordinator/next_roster.h"

#include <algorithm>

#include "common/job/layout.h"
#include "common/job/roster.h"
#include "common/plan/limits.h"

namespace gradwire {
namespace {

using Ids = google::protobuf::RepeatedField<uint32_t>;

bool Has(const Ids& ids, uint32_t id) { return std::ranges::find(ids, id) != ids.end(); }

void Remove(const Ids& gone, Ids& ids) {
  ids.erase(std::remove_if(ids.begin(), ids.end(), [&](uint32_t id) { return Has(gone, id); }),
            ids.end());
}

wire::Roster Successor(const RosterAuthor& author) {
  wire::Roster next = author.roster;
  next.set_epoch(next.epoch() + 1);
  next.set_author(author.instance);
  next.clear_setback();
  RecordOwners(author.plan, *next.mutable_layout());
  return next;
}

// A move is completed on its new pservers, and undone on its old ones. If none were among both, a
// lead that wakes late could do the one while its successor does the other. So the first pserver
// then stays for now, and goes when the wish is repeated.
Pservers WithOneThatStays(const wire::Layout& present, const Pservers& wanted) {
  const auto stays = [&](const wire::Layout::Pserver& each) {
    return PositionOf(present, each.id()).has_value();
  };
  if (std::any_of(wanted.begin(), wanted.end(), stays)) return wanted;
  Pservers all;
  *all.Add() = present.pservers(0);
  all.Add(wanted.begin(), wanted.begin() + std::min(wanted.size(), kMaxPservers - 1));
  return all;
}

}  // namespace

wire::Changes MergeChanges(absl::Span<const ReplicaChanges> replicas) {
  wire::Changes all;
  for (const auto& [changes, in_sync] : replicas) {
    all.mutable_leaving()->MergeFrom(changes->leaving());
    all.mutable_lost()->MergeFrom(changes->lost());
    if (!changes->pservers().empty()) *all.mutable_pservers() = changes->pservers();
    if (in_sync && changes->all_paused()) all.set_all_paused(true);
    for (const uint32_t id : changes->joining()) {
      const auto has_reached = [id](const ReplicaChanges& other) {
        return !other.in_sync || Has(other.changes->joining(), id);
      };
      if (!Has(all.joining(), id) && std::ranges::all_of(replicas, has_reached))
        all.add_joining(id);
    }
  }
  return all;
}

wire::Roster RosterAfterPause(const RosterAuthor& author, const wire::Changes& changes,
                              wire::Handover paused) {
  wire::Roster next = Successor(author);
  next.clear_handover();
  Remove(changes.leaving(), *next.mutable_trainers());
  Remove(changes.lost(), *next.mutable_trainers());
  // Only a trainer that has the job's weights and its place in the data can take the lead.
  if (next.trainers().empty()) next.add_trainers(author.roster.trainers(0));
  next.mutable_trainers()->MergeFrom(changes.joining());

  const bool moves =
      !changes.pservers().empty() && !SamePservers(changes.pservers(), next.layout().pservers());
  // A sync job's replicas can take up other trainers. Those of a relaxed job are made anew, and in
  // mode geo only the handover can tell a new trainer the job's step.
  const v1::PserverProgram& program = author.plan.pservers(0);
  if (!moves && !program.relaxed() && !program.geo()) return next;
  *paused.mutable_source() = next.layout();
  if (moves)
    *next.mutable_layout() = Rebalance(paused.source(), author.plan,
                                       WithOneThatStays(paused.source(), changes.pservers()));
  next.mutable_layout()->set_id(author.instance);
  *next.mutable_handover() = std::move(paused);
  return next;
}

wire::Roster RosterWithoutLost(const RosterAuthor& author, const wire::Changes& changes) {
  wire::Roster next = Successor(author);
  Remove(changes.lost(), *next.mutable_trainers());
  return next;
}

wire::Roster RosterBeforeMove(const RosterAuthor& author, const std::string& why) {
  wire::Roster next = Successor(author);
  *next.mutable_layout() = next.handover().source();
  next.mutable_layout()->set_id(author.instance);
  next.set_setback(why);
  return next;
}

}  // namespace gradwire
