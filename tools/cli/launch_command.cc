#include <unistd.h>

#include <cstdlib>

#include "common/base/environment.h"
#include "common/base/report.h"
#include "tools/cli/cluster_flags.h"
#include "tools/cli/commands.h"
#include "tools/launch/run_folder.h"

namespace gradwire {
namespace {

constexpr char kProgram[] = "gradwire launch";
constexpr char kUsage[] = R"(Usage: gradwire launch --pservers=2 --trainers=2 JOB_FLAGS
       gradwire launch --pservers=2 --trainers=2 -- COMMAND...

Runs a job on this machine, on ports that the kernel picks, and leaves no process behind. COMMAND is
any trainer program. It learns of the cluster from GRADWIRE_ENDPOINTS, RANK, WORLD_SIZE, LOCAL_RANK,
MASTER_ADDR and MASTER_PORT.)";

absl::Status Run(Keeper& keeper, ClusterFlags& cluster) {
  RunFolder folder;
  GW_RETURN_IF_ERROR(folder.Create(keeper, cluster.run_dir));
  cluster.launch.folder = folder.path();
  absl::Status status = Launch(keeper, cluster.launch);
  folder.KeepIfChildFailed(status);
  return status;
}

}  // namespace

int LaunchCommand(const std::vector<std::string>& arguments) {
  ClusterFlags cluster{ClusterFlags::kLaunch};
  FlagSet flags(kProgram, kUsage);
  cluster.AddTo(flags);
  if (const auto exit = flags.Parse(arguments, [&] { return cluster.Resolve(flags); }))
    return *exit;
  if (isatty(STDOUT_FILENO) && std::getenv(env::kProgress) == nullptr) {
    cluster.launch.environment[env::kProgress] = "bar";
  }
  return Keeper::Run([&](Keeper& keeper) { return keeper.Report(kProgram, Run(keeper, cluster)); });
}

}  // namespace gradwire
