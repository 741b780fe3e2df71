// Questions about a Roster and its Layout, which proto/internal/roster.proto defines.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "proto/internal/control.pb.h"

namespace gradwire {

using Pservers = google::protobuf::RepeatedPtrField<wire::Layout::Pserver>;

// The roster of epoch 0, as a process's flags describe it.
wire::Roster FirstRoster(const std::vector<std::string>& endpoints, uint32_t trainers,
                         uint32_t copies);

// Whether `a` replaces `b`. No roster of epoch 0 replaces any.
inline bool IsNewer(const wire::Roster& a, const wire::Roster& b) {
  return a.epoch() > 0 && std::pair(a.epoch(), a.author()) > std::pair(b.epoch(), b.author());
}

// A trainer's position in the roster, if it is there.
std::optional<uint32_t> RankOf(const wire::Roster& roster, uint32_t trainer);
// The position of the pserver with this id, if it is there.
std::optional<uint32_t> PositionOf(const wire::Layout& layout, uint32_t pserver);
std::vector<std::string> EndpointsOf(const wire::Layout& layout);
// Whether two lists have the same ids in the same order.
bool SamePservers(const Pservers& a, const Pservers& b);
// Whether the roster's handover changes the pservers, so that going back to the old ones could
// help.
inline bool CanUndoMove(const wire::Roster& roster) {
  return roster.has_handover() &&
         !SamePservers(roster.layout().pservers(), roster.handover().source().pservers());
}

inline uint32_t ReplicaCount(const wire::Layout& layout) {
  return layout.pservers_size() * layout.copies();
}
inline uint32_t PartitionOf(const wire::Layout& layout, uint32_t replica) {
  return replica % layout.pservers_size();
}
// Which copy of its partition a replica is. That is also its place among its pserver's replicas.
inline uint32_t SlotOf(const wire::Layout& layout, uint32_t replica) {
  return replica / layout.pservers_size();
}
inline const wire::Layout::Pserver& PserverOf(const wire::Layout& layout, uint32_t replica) {
  const uint32_t position = PartitionOf(layout, replica) + SlotOf(layout, replica);
  return layout.pservers(position % layout.pservers_size());
}
// "pserver 1 (10.0.0.5:4711)".
std::string NameOf(const wire::Layout::Pserver& pserver);

// Whether trainers may join and leave a job while it runs.
inline bool IsElastic(const wire::Join& job) {
  return job.replayable() && (job.slices() != 0 || job.program().relaxed());
}

// These check what a peer has sent.
absl::Status ValidatePservers(const Pservers& all);
absl::Status ValidateRoster(const wire::Roster& roster);
absl::Status ValidateView(const wire::ClusterView& view, const wire::Roster& roster,
                          uint32_t slices);

// Gives a valid roster the addresses by which this process's flags name the job's first pservers.
void UseOwnAddresses(const std::vector<std::string>& endpoints, wire::Roster& roster);

}  // namespace gradwire
