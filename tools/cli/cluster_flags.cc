#include "tools/cli/cluster_flags.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "common/base/environment.h"
#include "common/base/machine.h"
#include "common/plan/limits.h"
#include "common/transport/endpoint.h"
#include "trainer/job/job_flags.h"

namespace gradwire {

namespace {

absl::Status ResolveRecovery(ClusterFlags& cluster) {
  LaunchOptions& launch = cluster.launch;
  RecoveryOptions& recovery = cluster.recovery;
  if (cluster.use != ClusterFlags::kCompare) GW_RETURN_IF_ERROR(recovery.ReadEnvironment());
  GW_RETURN_IF_ERROR(recovery.Validate(launch.pservers, cluster.job.mode != "sync"));
  const auto text = [](const auto& value) {
    return value ? std::optional(absl::StrCat(*value)) : std::nullopt;
  };
  launch.checkpoint_dir = recovery.checkpoint_dir.value_or("");
  launch.replicated = recovery.replicas.value_or(1) > 1;
  launch.environment[env::kCheckpointDir] = recovery.checkpoint_dir;
  launch.environment[env::kCheckpointEvery] = text(recovery.checkpoint_every);
  launch.environment[env::kContinueFrom] = recovery.continue_from;
  launch.environment[env::kReplicas] = text(recovery.replicas);
  return CheckRange("max_restarts", launch.max_restarts, 0, 100'000);
}

// Python holds back what it prints to a pipe or a file, and loses that when it is killed.
void UnbufferPython(ClusterFlags& cluster) {
  constexpr char kVariable[] = "PYTHONUNBUFFERED";
  if (cluster.use == ClusterFlags::kManifest || std::getenv(kVariable) == nullptr)
    cluster.launch.environment[kVariable] = absl::StrCat(1);
}

}  // namespace

void ClusterFlags::AddTo(FlagSet& flags) {
  flags.BeginSection("Cluster flags");
  flags.Add("pservers", &launch.pservers, "The number of pservers.");
  if (use != kRun) flags.Add("trainers", &launch.trainers, "The number of trainers.");
  flags.Add("timeout", &launch.timeout,
            absl::StrCat("How long to wait for a peer that is absent or silent.",
                         launch.timeout ? "" : " [60s]"));
  if (use == kCompare || use == kLaunch) {
    flags.Add(
        "run_dir", &run_dir,
        "A folder for each process's log and process id. By default a temporary one, which is "
        "kept only after a failure.");
  }
  if (use != kCompare) recovery.AddTo(flags);
  if (use == kLaunch || use == kManifest) {
    flags.Add("max_restarts", &launch.max_restarts,
              "How often to restart a process that was killed, or the job after an error.");
  }
  AddAccessFlags(flags, launch.access);
  AddJobFlags(flags, job);
  flags.AcceptCommand(&launch.command);
}

absl::Status ClusterFlags::Resolve(const FlagSet& flags, absl::string_view allowed_job_flag) {
  GW_RETURN_IF_ERROR(CheckRange("pservers", launch.pservers, 0, kMaxPservers));
  GW_RETURN_IF_ERROR(CheckRange("trainers", launch.trainers, 1, kMaxTrainers));
  if (launch.timeout) GW_RETURN_IF_ERROR(CheckTimeoutFlag(*launch.timeout));
  GW_RETURN_IF_ERROR(ResolveRecovery(*this));
  GW_ASSIGN_OR_RETURN(access, Access::Resolve(launch.access));
  const bool own_command = !launch.command.empty();
  if (!own_command)
    launch.command = {use == kManifest ? "gradwire-trainer" : SiblingProgram("gradwire-trainer")};
  // These reach any command.
  const std::map<std::string, const char*> variables = {
      {"transport", env::kTransport}, {"compression", env::kCompression}, {"trace", env::kTrace}};
  for (const FlagSet::Given& flag : flags.given()) {
    if (flag.section != kJobSection) continue;
    if (!own_command) {
      launch.command.push_back(absl::StrCat("--", flag.name, "=", flag.value));
    } else if (variables.contains(flag.name)) {
      launch.environment[variables.at(flag.name)] = flag.value;
    } else if (flag.name != allowed_job_flag) {
      return Invalid("--", flag.name,
                     " is a job flag; put it after the command, among its arguments");
    }
  }
  GW_RETURN_IF_ERROR(ValidateJobOptions(job, {.model = !own_command, .data = !own_command}));
  if (!own_command && launch.pservers == 0 && launch.trainers > 1) {
    return Invalid("--trainers=", launch.trainers, " needs --pservers of at least 1");
  }
  UnbufferPython(*this);
  // Otherwise each trainer would start a thread for every core.
  if ((use == kCompare || use == kLaunch) && std::getenv(env::kThreads) == nullptr) {
    launch.environment[env::kThreads] = absl::StrCat(std::max(1, UsableCores() / launch.trainers));
  }
  return absl::OkStatus();
}

}  // namespace gradwire
