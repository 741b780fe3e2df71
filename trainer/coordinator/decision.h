// How a job goes on after any start or crash. It is a pure function of the replicas' reports.

#pragma once

#include <optional>
#include <string>

#include "absl/types/span.h"
#include "proto/internal/control.pb.h"

namespace gradwire {

// What the lead knows of one replica.
struct ReplicaStatus {
  wire::ReplicaReport report;
  // The last try to reach its pserver has failed, so the report may be out of date.
  bool unreachable = false;
};

struct Decision {
  // The next view, whose origin is live, the handover or the initial values. The Coordinator puts a
  // checkpoint in place of the initial values if there is one.
  std::optional<wire::ClusterView> view;
  // With no view, this completes "waiting for". It is empty while trainers are missing, since the
  // pservers name those.
  std::string waiting_for;
};

// `replicas` are in the order of the roster's layout. If the trainers can take up the job at any
// step (`rejoins`), and each partition has a replica that can serve the same version, the job goes
// on from the newest such version. So it does if the trainers of a geo job have all kept their
// state, and there is no handover. Otherwise it goes on from the roster's handover, if every
// replica still awaits that. Otherwise it waits for every replica, and begins a new generation.
Decision DecideView(const wire::Roster& roster, uint32_t slices, bool rejoins,
                    absl::Span<const ReplicaStatus> replicas);

}  // namespace gradwire
