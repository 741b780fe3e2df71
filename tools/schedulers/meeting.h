// How the tasks of a job learn each other's addresses, and their roles.

#pragma once

#include "common/cluster/membership.h"
#include "common/collective/communicator.h"
#include "common/rpc/access.h"

namespace gradwire {

struct Assignment {
  // With no trainer id, the task is the pserver at `address`.
  Membership job;
  // As its peers know it, and the host that it binds.
  Endpoint address;
  std::string listen;
  // Holds the port of `address`.
  PortReservation port;
  // Trainer 0's `address`, which is free for the trainers' collectives.
  Endpoint master;
  // Its number among its host's trainers, and how many those are.
  int local_rank = 0;
  int local_trainers = 0;
};

// The ranks of `tasks` meet at its master's port. The pservers are spread evenly among them, and so
// over the hosts, and task 0 is trainer 0.
absl::StatusOr<Assignment> Meet(collective::Options tasks, const Access& access, int pservers);

}  // namespace gradwire
