#include "trainer/coordinator/decision.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"

namespace gradwire {
namespace {

using Replicas = absl::Span<const ReplicaStatus>;

bool Serves(const ReplicaStatus& replica, uint64_t generation, uint64_t version) {
  const wire::ReplicaReport& report = replica.report;
  return !replica.unreachable && report.generation() == generation && report.oldest() <= version &&
         version <= report.newest();
}

// The replicas that can go on from a version together, or none if some partition has no such one.
std::set<uint32_t> InSyncAt(const wire::Placement& placement, Replicas replicas,
                            uint64_t generation, uint64_t version) {
  struct Candidates {
    std::vector<uint32_t> untouched;
    std::vector<uint32_t> into_next_step;
  };
  std::map<uint32_t, Candidates> partitions;
  for (uint32_t i = 0; i < replicas.size(); ++i) {
    Candidates& found = partitions[placement.replicas(i).partition()];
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
void ResumeIfPossible(Replicas replicas, wire::ClusterView& view) {
  for (const ReplicaStatus& replica : replicas) {
    const uint64_t generation = replica.report.generation(), version = replica.report.newest();
    const bool is_newer =
        view.origin() != wire::ClusterView::ORIGIN_LIVE || version > view.version();
    if (generation == 0 || !is_newer) continue;
    const std::set<uint32_t> in_sync = InSyncAt(view.placement(), replicas, generation, version);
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

}  // namespace

Decision DecideView(const wire::Placement& placement, uint32_t trainers, bool rejoins,
                    Replicas replicas) {
  wire::ClusterView view;
  for (const ReplicaStatus& replica : replicas) {
    if (replica.unreachable) continue;
    // Every replica that can be reached must have heard from the same trainers.
    const uint64_t members = replica.report.members();
    if (members == 0 || (view.members() != 0 && members != view.members())) return {};
    view.set_members(members);
  }
  *view.mutable_placement() = placement;
  for (uint32_t trainer = 0; trainer < trainers; ++trainer) view.add_slice_owners(trainer);
  view.set_origin(wire::ClusterView::ORIGIN_INITIAL);
  view.set_generation(RandomAt(view.members(), 0) | 1);
  if (rejoins) ResumeIfPossible(replicas, view);

  const auto* missing = std::ranges::find(replicas, true, &ReplicaStatus::unreachable);
  if (view.origin() == wire::ClusterView::ORIGIN_LIVE || missing == replicas.end()) return {view};
  return {.waiting_for =
              absl::StrCat("pserver ", placement.replicas(missing - replicas.begin()).pserver(),
                           ", since the others cannot go on without it")};
}

}  // namespace gradwire
