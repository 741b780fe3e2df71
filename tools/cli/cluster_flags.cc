#include "tools/cli/cluster_flags.h"

#include <algorithm>
#include <cstdlib>

#include "common/base/environment.h"
#include "common/base/machine.h"
#include "common/plan/limits.h"
#include "common/transport/endpoint.h"
#include "trainer/job/job_flags.h"

namespace gradwire {

namespace {

// `compare` has no options for recovery, since its second run would resume from the first.
std::optional<option::Section> MissingSection(const ClusterFlags& cluster) {
  if (cluster.use == ClusterFlags::kCompare) return option::kRecovery;
  return std::nullopt;
}

// Passes the job's options to the trainers: as variables where they have one, which reach any
// command, and otherwise as arguments.
absl::Status PassOptions(ClusterFlags& cluster, OptionTexts given, bool own_command,
                         absl::string_view allowed_job_flag) {
  LaunchOptions& launch = cluster.launch;
  const std::optional<option::Section> missing = MissingSection(cluster);
  GW_ASSIGN_OR_RETURN(OptionTexts variables, ReadJobVariables(cluster.job, given, missing));
  given.merge(variables);
  for (const OptionSpec& spec : OptionSpecs()) {
    if (spec.section == missing) launch.environment[spec.variable()] = std::nullopt;
    if (!given.contains(spec.name)) continue;
    if (spec.AppliesTo(option::kVariable)) {
      launch.environment[spec.variable()] = given[spec.name];
    } else if (!own_command) {
      launch.command.push_back(absl::StrCat("--", spec.name, "=", given[spec.name]));
    } else if (spec.name != allowed_job_flag) {
      return Invalid("--", spec.name,
                     " is a job flag; put it after the command, among its arguments");
    }
  }
  launch.checkpoint_dir = cluster.job.checkpoint_dir;
  launch.replicated = cluster.job.replicas.value_or(1) > 1;
  return absl::OkStatus();
}

// Sets a variable for the trainers, unless the user has. A pod does not get the user's.
void SetDefault(ClusterFlags& cluster, const char* variable, absl::string_view value) {
  if (cluster.use == ClusterFlags::kManifest || std::getenv(variable) == nullptr)
    cluster.launch.environment[variable] = std::string(value);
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
  if (use == kLaunch || use == kManifest) {
    flags.Add("max_restarts", &launch.max_restarts,
              "How often to restart a process that was killed, or the job after an error.");
  }
  AddAccessFlags(flags, launch.access);
  AddJobFlags(flags, job, option::kTraining, MissingSection(*this));
  flags.AcceptCommand(&launch.command);
}

absl::Status ClusterFlags::Resolve(const FlagSet& flags, absl::string_view allowed_job_flag) {
  GW_RETURN_IF_ERROR(CheckRange("pservers", launch.pservers, 0, kMaxPservers));
  GW_RETURN_IF_ERROR(CheckRange("trainers", launch.trainers, 1, kMaxTrainers));
  if (launch.timeout) GW_RETURN_IF_ERROR(CheckTimeoutFlag(*launch.timeout));
  GW_RETURN_IF_ERROR(CheckRange("max_restarts", launch.max_restarts, 0, 100'000));
  GW_ASSIGN_OR_RETURN(access, Access::Resolve(launch.access));
  const bool own_command = !launch.command.empty();
  if (!own_command)
    launch.command = {use == kManifest ? "gradwire-trainer" : SiblingProgram("gradwire-trainer")};
  GW_RETURN_IF_ERROR(PassOptions(*this, GivenOptions(flags), own_command, allowed_job_flag));
  if (job.data == "-")
    return Invalid("--data=- is for one process; give a file, or run gradwire-trainer itself");
  GW_RETURN_IF_ERROR(ValidateJobOptions(
      job, {.model = !own_command, .data = !own_command, .pservers = launch.pservers}));
  GW_RETURN_IF_ERROR(CheckTrainersFit(job, launch.trainers));
  if (!own_command && launch.pservers == 0 && launch.trainers > 1) {
    return Invalid("--trainers=", launch.trainers, " needs --pservers of at least 1");
  }
  // Python holds back what it prints to a pipe or a file, and loses that when it is killed.
  SetDefault(*this, "PYTHONUNBUFFERED", "1");
  // malloc would give each step's tensors back to the kernel, and fault them in again in the next.
  if (own_command) {
    SetDefault(*this, "GLIBC_TUNABLES",
               "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432:"
               "glibc.malloc.trim_threshold=134217728");
  }
  // Otherwise each trainer would start a thread for every core.
  if ((use == kCompare || use == kLaunch) && std::getenv(env::kThreads) == nullptr) {
    launch.environment[env::kThreads] = absl::StrCat(std::max(1, UsableCores() / launch.trainers));
  }
  return absl::OkStatus();
}

}  // namespace gradwire
