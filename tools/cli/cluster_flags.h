#pragma once

#include "common/base/flags.h"
#include "common/job/job_options.h"
#include "common/transport/access.h"
#include "tools/launch/launcher.h"

namespace gradwire {

// The flags of the commands that start a job: the cluster, and a job or a command.
struct ClusterFlags {
  enum Use { kCompare, kLaunch, kRun, kManifest };

  // Adds those that the use has.
  void AddTo(FlagSet& flags);
  // Checks what was read, and completes `launch` but for its folder. Of the job flags, only
  // those with a variable and `allowed_job_flag` may come with a command.
  absl::Status Resolve(const FlagSet& flags, absl::string_view allowed_job_flag = "");

  const Use use;
  LaunchOptions launch{.pservers = 1, .trainers = 1};
  std::string run_dir;
  JobOptions job;
  // What the files of `launch.access` hold.
  Access access;
};

}  // namespace gradwire
