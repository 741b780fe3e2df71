#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace gradwire {

// Looks for trainers that are frozen, and keeps up the heartbeat of
// common/process/launcher_heartbeat.h. A trainer is frozen if it or a process below it is stopped,
// as by SIGSTOP, and none of them does any work.
class Watchdog {
 public:
  Watchdog(std::string heartbeat_file, absl::Duration timeout);

  // How often to call Look.
  absl::Duration interval() const { return interval_; }

  // `running` has the trainers' process ids. The heartbeat stops unless they are `all` the job's
  // trainers, and none of them is frozen. A call that comes too soon does nothing.
  void Look(const std::vector<pid_t>& running, bool all);

  absl::Duration FrozenFor(pid_t trainer) const;

 private:
  // Of a trainer that has a stopped process.
  struct Stop {
    std::string counters;
    absl::Duration idle;
  };

  const std::string heartbeat_file_;
  const absl::Duration interval_;
  double last_look_ = 0;
  std::map<pid_t, Stop> stops_;
};

}  // namespace gradwire
