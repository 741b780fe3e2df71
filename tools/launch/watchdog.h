#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace gradwire {

// Looks for trainers that are frozen, as by SIGSTOP, and keeps up the heartbeat of
// common/process/launcher_heartbeat.h.
class Watchdog {
 public:
  Watchdog(std::string heartbeat_file, absl::Duration timeout);

  // How often to call Look.
  absl::Duration interval() const { return interval_; }

  // `running` has the trainers' process ids. The heartbeat stops unless they are `all` the job's
  // trainers, and none of them is frozen. A call that comes too soon does nothing.
  void Look(const std::vector<pid_t>& running, bool all);

  // For how long this trainer, or any process below it, has been frozen.
  absl::Duration FrozenFor(pid_t trainer) const;

 private:
  const std::string heartbeat_file_;
  const absl::Duration interval_;
  double last_look_ = 0;
  std::map<pid_t, absl::Duration> frozen_;
};

}  // namespace gradwire
