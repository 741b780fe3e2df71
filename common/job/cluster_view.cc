#include "common/job/cluster_view.h"

#include <algorithm>
#include <set>

#include "common/plan/limits.h"

namespace gradwire {
namespace {

using Replica = wire::Placement::Replica;

std::vector<uint32_t> ReplicasWith(const wire::Placement& placement,
                                   uint32_t (Replica::*field)() const, uint32_t value) {
  std::vector<uint32_t> found;
  for (int i = 0; i < placement.replicas_size(); ++i) {
    if ((placement.replicas(i).*field)() == value) found.push_back(i);
  }
  return found;
}

}  // namespace

wire::Placement DefaultPlacement(uint32_t pservers, uint32_t copies) {
  wire::Placement placement;
  for (uint32_t copy = 0; copy < copies; ++copy) {
    for (uint32_t partition = 0; partition < pservers; ++partition) {
      Replica& replica = *placement.add_replicas();
      replica.set_partition(partition);
      replica.set_pserver((partition + copy) % pservers);
    }
  }
  return placement;
}

std::vector<uint32_t> ReplicasOf(const wire::Placement& placement, uint32_t partition) {
  return ReplicasWith(placement, &Replica::partition, partition);
}

std::vector<uint32_t> ReplicasOn(const wire::Placement& placement, uint32_t pserver) {
  return ReplicasWith(placement, &Replica::pserver, pserver);
}

uint32_t SlotOf(const wire::Placement& placement, uint32_t replica) {
  const std::vector<uint32_t> all = ReplicasOn(placement, placement.replicas(replica).pserver());
  return std::ranges::find(all, replica) - all.begin();
}

absl::Status ValidateView(const wire::ClusterView& view, const wire::Placement& placement,
                          uint32_t trainers) {
  if (view.generation() == 0) return Invalid("it names no generation");
  if ((view.version() | view.steps()) >> 48) return Invalid("it begins after too many steps");
  if (!wire::ClusterView::Origin_IsValid(view.origin())) return Invalid("its origin is unknown");
  if (view.placement().SerializeAsString() != placement.SerializeAsString())
    return Invalid("it has another placement than the job");
  for (const uint32_t replica : view.out_of_sync()) {
    if (replica >= uint32_t(placement.replicas_size()))
      return Invalid("there is no replica ", replica);
  }
  const std::set<uint32_t> owners(view.slice_owners().begin(), view.slice_owners().end());
  if (owners.size() != trainers || *owners.rbegin() != trainers - 1 ||
      view.slice_owners_size() > kMaxSlices) {
    return Invalid("it must give each trainer a slice, and have at most ", kMaxSlices);
  }
  return absl::OkStatus();
}

uint32_t SliceOf(const wire::ClusterView& view, uint32_t trainer) {
  return std::ranges::find(view.slice_owners(), trainer) - view.slice_owners().begin();
}

}  // namespace gradwire
