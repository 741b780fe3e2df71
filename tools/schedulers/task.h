#pragma once

#include <optional>
#include <string>

#include "common/base/status.h"

namespace gradwire {

// One of the processes that srun or mpirun has started.
struct SchedulerTask {
  // Nothing if neither has started this one.
  static absl::StatusOr<std::optional<SchedulerTask>> FromEnvironment();

  int rank = 0;
  int size = 1;
  bool one_host = false;
  // Where task 0 runs; empty if the scheduler does not say.
  std::string first_host;
  // The same for all tasks of the job, and unlikely to be another job's. It is 0 if the scheduler
  // gives the job no id.
  int port = 0;
};

}  // namespace gradwire
