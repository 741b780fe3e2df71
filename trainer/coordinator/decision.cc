#include "trainer/coordinator/decision.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/job/roster.h"

namespace gradwire {
namespace {

using Replicas = absl::Span<const ReplicaStatus>;

bool Serves(const ReplicaStatus& replica, uint64_t generation, uint64_t version) {
  const wire::ReplicaReport& report = replica.report;
  return !replica.unreachable && report.generation() == generation && report.oldest() <= version &&
         version <= report.newest();
}

// The replicas that can go on from a version together, or none if some partition has no such one.
std::set<uint32_t> InSyncAt(const wire::Layout& layout, Replicas replicas, uint64_t generation,
                            uint64_t version) {
  struct Candidates {
    std::vector<uint32_t> untouched;
    std::vector<uint32_t> into_next_step;
  };
  std::map<uint32_t, Candidates> partitions;
  for (uint32_t i = 0; i < replicas.size(); ++i) {
    Candidates& found = partitions[PartitionOf(layout, i)];
    if (!Serves(replicas[i], generation, version)) continue;
    (replicas[i].report.touched() <= version ? found.untouched : found.into_next_step).push_back(i);
  }
  std::set<uint32_t> in_sync;
  for (const auto& [partition, found] : partitions) {
    in_sync.insert(found.untouched.begin(), found.untouched.end());
    if (!found.untouched.empty()) continue;
    if (found.into_next_step.empty()) return {};
    // Two that are into the next step could end up apart, if the trainers do not repeat it exactly.
    in_sync.insert(found.into_next_step[0]);
  }
  return in_sync;
}

// Moves the view to the newest version that the replicas can go on with, if there is one.
void ResumeIfPossible(const wire::Layout& layout, Replicas replicas, wire::ClusterView& view) {
  for (const ReplicaStatus& replica : replicas) {
    const uint64_t generation = replica.report.generation(), version = replica.report.newest();
    const bool is_newer =
        view.origin() != wire::ClusterView::ORIGIN_LIVE || version > view.version();
    if (generation == 0 || !is_newer) continue;
    const std::set<uint32_t> in_sync = InSyncAt(layout, replicas, generation, version);
    if (in_sync.empty()) continue;
    view.set_origin(wire::ClusterView::ORIGIN_LIVE);
    view.set_generation(generation);
    view.set_version(version);
    view.set_steps(version);
    view.clear_out_of_sync();
    for (uint32_t i = 0; i < replicas.size(); ++i) {
      if (!in_sync.contains(i)) view.add_out_of_sync(i);
    }
  }
}

// Moves the view to the roster's handover, if that is open and each partition has a replica that
// can be reached.
void HandOverIfPossible(const wire::Roster& roster, Replicas replicas, wire::ClusterView& view) {
  std::set<uint32_t> partitions;
  for (uint32_t i = 0; i < replicas.size(); ++i) {
    if (replicas[i].unreachable) continue;
    if (!replicas[i].report.awaits_handover()) return;
    partitions.insert(PartitionOf(roster.layout(), i));
  }
  if (std::ssize(partitions) < roster.layout().pservers_size()) return;
  view.set_origin(wire::ClusterView::ORIGIN_HANDOVER);
  view.set_generation(roster.handover().generation());
  view.set_version(roster.handover().version());
  view.set_steps(roster.handover().steps());
  for (uint32_t i = 0; i < replicas.size(); ++i) {
    if (replicas[i].unreachable) view.add_out_of_sync(i);
  }
}

}  // namespace

Decision DecideView(const wire::Roster& roster, uint32_t slices, bool rejoins, Replicas replicas) {
  wire::ClusterView view;
  for (const ReplicaStatus& replica : replicas) {
    if (replica.unreachable) continue;
    // Every replica that can be reached must have heard from the same trainers.
    const uint64_t members = replica.report.members();
    if (members == 0 || (view.members() != 0 && members != view.members())) return {};
    view.set_members(members);
  }
  *view.mutable_trainers() = roster.trainers();
  view.set_slices(slices);
  view.set_origin(wire::ClusterView::ORIGIN_INITIAL);
  view.set_generation(RandomAt(view.members(), 0) | 1);
  // Trainers that keep state go on from a handover, or with none after they have lost a trainer.
  const bool all_continue = !roster.has_handover() && std::ranges::all_of(replicas, [](auto& each) {
    return each.unreachable || each.report.all_continue();
  });
  if (rejoins || all_continue) ResumeIfPossible(roster.layout(), replicas, view);
  if (view.origin() == wire::ClusterView::ORIGIN_INITIAL && roster.has_handover())
    HandOverIfPossible(roster, replicas, view);

  const auto* missing = std::ranges::find(replicas, true, &ReplicaStatus::unreachable);
  if (view.origin() != wire::ClusterView::ORIGIN_INITIAL || missing == replicas.end())
    return {view};
  return {.waiting_for =
              absl::StrCat("pserver ", PserverOf(roster.layout(), missing - replicas.begin()).id(),
                           ", since the others cannot go on without it")};
}

}  // namespace gradwire
