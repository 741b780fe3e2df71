#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/transport/access_options.h"
#include "tools/launch/child.h"
#include "tools/launch/keeper.h"

namespace gradwire {

struct LaunchOptions {
  int pservers = 0;
  int trainers = 1;
  // The trainer program and its arguments.
  std::vector<std::string> command;
  std::optional<absl::Duration> timeout;
  // For the trainers, beside the cluster's variables.
  Environment environment;
  // For the pservers too, if it is not empty.
  std::string checkpoint_dir;
  int max_restarts = 0;
  // The trainers can do without a pserver.
  bool replicated = false;
  // Run `command` once, with none of the cluster's variables.
  bool alone = false;
  // Gets NAME.log for each process, and NAME.pid while it runs, and the JobFiles.
  std::string folder;
  // Keep the processes' output to their logs.
  bool quiet = false;
  // Fail unless the pservers exit by themselves, as they do when they have served a whole job.
  bool pservers_must_serve = false;
  // For all the processes. With no token, the job gets a fresh one.
  AccessOptions access;
};

// Runs a job on this machine, and returns once none of its processes is left. If one fails with no
// restart left, the others are ended, and the error shows that one with its last lines and its log.
// CANCELLED if the keeper was told to stop.
absl::Status Launch(Keeper& keeper, const LaunchOptions& options);

}  // namespace gradwire
