// Questions about a ClusterView and its Placement, which proto/internal/control.proto defines.

#pragma once

#include <vector>

#include "common/base/status.h"
#include "proto/internal/control.pb.h"

namespace gradwire {

// Partition p lies on pserver p, and its further copies on the pservers that follow.
wire::Placement DefaultPlacement(uint32_t pservers, uint32_t copies);

// The replicas of one partition, in order.
std::vector<uint32_t> ReplicasOf(const wire::Placement& placement, uint32_t partition);
// The replicas that one pserver holds, in order. A replica's position here is its slot.
std::vector<uint32_t> ReplicasOn(const wire::Placement& placement, uint32_t pserver);
uint32_t SlotOf(const wire::Placement& placement, uint32_t replica);

// Checks what a peer has sent as the view of a job with this placement and number of trainers.
absl::Status ValidateView(const wire::ClusterView& view, const wire::Placement& placement,
                          uint32_t trainers);

// The first slice that a valid view gives to the trainer.
uint32_t SliceOf(const wire::ClusterView& view, uint32_t trainer);

}  // namespace gradwire
