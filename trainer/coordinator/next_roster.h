// How the lead makes a job's next roster. These are pure functions of the present one.

#pragma once

#include "absl/types/span.h"
#include "proto/internal/roster.pb.h"
#include "proto/plan.pb.h"

namespace gradwire {

// What one replica has been asked to change, and whether it takes part in the steps.
struct ReplicaChanges {
  const wire::Changes* changes = nullptr;
  bool in_sync = true;
};

// Merges the replicas' wishes. A trainer may join only once it has reached all that are in sync.
wire::Changes MergeChanges(absl::Span<const ReplicaChanges> replicas);

inline bool NeedsPause(const wire::Changes& changes) {
  return !changes.joining().empty() || !changes.leaving().empty() || !changes.pservers().empty();
}

// The lead's own part in a new roster.
struct RosterAuthor {
  // The present roster, and its plan.
  const wire::Roster& roster;
  const v1::Plan& plan;
  // A random number that no other lead has.
  uint64_t instance = 0;
};

// The roster after a pause, at which the replicas have the state of `paused`, whose source is not
// set. If every trainer wants to leave, the lead stays.
wire::Roster RosterAfterPause(const RosterAuthor& author, const wire::Changes& changes,
                              wire::Handover paused);

// The roster without the trainers that are lost. It needs no pause.
wire::Roster RosterWithoutLost(const RosterAuthor& author, const wire::Changes& changes);

// The roster that goes back to the pservers that still have the state.
wire::Roster RosterBeforeMove(const RosterAuthor& author, const std::string& why);

}  // namespace gradwire
