// How the tasks of a job learn each other's addresses, and their roles.

#pragma once

#include <sched.h>

#include "collective/communicator.h"
#include "common/job/roles.h"
#include "common/transport/access.h"

namespace gradwire {

// What each task tells the others of itself.
struct TaskResources {
  Endpoint address;
  bool has_gpu = false;
  // The cores to which it is bound.
  cpu_set_t cores{};
};

struct Assignment {
  // With no trainer id, the task is the pserver at `address`.
  JobPosition job;
  // As its peers know it, and the host that it binds.
  Endpoint address;
  std::string listen;
  // Holds the port of `address`.
  PortReservation port;
  // Trainer 0's `address`, which is free for the trainers' collectives.
  Endpoint master;
  // Its number among its host's trainers.
  int local_rank = 0;
  // Its share of the cores that it has in common with other trainers.
  int threads = 1;
};

// Gives task `rank` all of its assignment but `listen` and `port`. The pservers are the tasks
// without a GPU as far as there are any, and are spread evenly, so that each host gets its share.
// The trainers of a host together may keep `quota` cores busy.
Assignment Assign(const std::vector<TaskResources>& tasks, int rank, int pservers, int64_t quota);

// The ranks of `tasks` meet at its master's port, and this one gets its assignment.
absl::StatusOr<Assignment> Meet(collective::Options tasks, const Access& access, int pservers);

}  // namespace gradwire
