#pragma once

#include "common/base/flags.h"
#include "tools/launch/launcher.h"
#include "trainer/client/checkpointer.h"
#include "trainer/job/job_options.h"

namespace gradwire {

// The flags that `launch` and `compare` share: the cluster, and a job or a command.
struct ClusterFlags {
  // Only a job that `recovers` has checkpoints, replicas and restarts.
  void AddTo(FlagSet& flags, bool recovers = false);
  // Checks what was read, and completes `launch` but for its folder. Of the job flags, only
  // `allowed_job_flag` may come with a command.
  absl::Status Resolve(const FlagSet& flags, absl::string_view allowed_job_flag = "");

  LaunchOptions launch{.pservers = 1, .trainers = 1};
  std::string run_dir;
  RecoveryOptions recovery;
  JobOptions job;

 private:
  absl::Status ResolveRecovery();

  bool recovers_ = false;
};

}  // namespace gradwire
