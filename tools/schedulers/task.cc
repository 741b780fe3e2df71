#include "tools/schedulers/task.h"

#include "absl/strings/str_split.h"
#include "common/base/environment.h"
#include "common/base/fingerprint.h"
#include "common/plan/limits.h"

namespace gradwire {
namespace {

std::string Text(const char* name) {
  std::string text;
  ReadText(name, text);
  return text;
}

// Below the ports that the kernel hands out.
int PortOf(const std::string& job) { return 20'000 + Fingerprint(job) % 10'000; }

// Of a list such as "rack[1-2]-node[07-09,12],login".
std::string FirstSlurmHost(absl::string_view list) {
  std::string host;
  for (size_t i = 0; i < list.size() && list[i] != ','; ++i) {
    if (list[i] != '[') {
      host += list[i];
      continue;
    }
    absl::StrAppend(&host, list.substr(i + 1, list.find_first_of("-,]", i) - i - 1));
    i = std::min(list.find(']', i), list.size());
  }
  return host;
}

std::string MpirunHost() {
  // Open MPI 4 gives mpirun's own addresses, as "12.0;tcp://10.0.0.1,10.1.0.1:4711".
  const std::string uri = Text("OMPI_MCA_orte_hnp_uri");
  const std::pair<std::string, std::string> halves = absl::StrSplit(uri, "tcp://");
  if (!halves.second.empty()) return halves.second.substr(0, halves.second.find_first_of(",:"));
  // Open MPI 5 names the job for mpirun's host and process, as "prterun-node-7-4711@1".
  const std::string job = Text("PMIX_NAMESPACE");
  const size_t first = job.find('-'), last = job.rfind('-');
  return job.starts_with("prterun-") && first < last ? job.substr(first + 1, last - first - 1) : "";
}

absl::StatusOr<SchedulerTask> ReadPlace(const char* rank_name, const char* size_name) {
  std::optional<int> rank, size;
  GW_RETURN_IF_ERROR(ReadVariable(rank_name, rank));
  GW_RETURN_IF_ERROR(ReadVariable(size_name, size));
  if (!rank || !size || *rank < 0 || *rank >= *size || *size > kMaxPservers + kMaxTrainers) {
    return Invalid(rank_name, "=", Text(rank_name), " and ", size_name, "=", Text(size_name),
                   " name no task of a job of at most ", kMaxPservers + kMaxTrainers);
  }
  return SchedulerTask{*rank, *size};
}

absl::StatusOr<SchedulerTask> ReadOpenMpiTask() {
  GW_ASSIGN_OR_RETURN(SchedulerTask task,
                      ReadPlace("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"));
  task.one_host = Text("OMPI_COMM_WORLD_LOCAL_SIZE") == Text("OMPI_COMM_WORLD_SIZE");
  task.first_host = FirstSlurmHost(Text("SLURM_JOB_NODELIST"));
  if (task.first_host.empty()) task.first_host = MpirunHost();
  task.port = PortOf(Text("PMIX_NAMESPACE"));
  return task;
}

void ReadSlurmStep(SchedulerTask& task) {
  task.first_host = FirstSlurmHost(Text("SLURM_STEP_NODELIST"));
  task.port = PortOf(absl::StrCat(Text("SLURM_JOB_ID"), ".", Text("SLURM_STEP_ID")));
}

// Hydra is the mpiexec of MPICH and Intel MPI. Under Slurm it starts one proxy on each node as a
// step, so Slurm's variables give the hosts, but number the proxies and not the tasks.
absl::StatusOr<SchedulerTask> ReadHydraTask(bool in_step) {
  GW_ASSIGN_OR_RETURN(SchedulerTask task, ReadPlace("PMI_RANK", "PMI_SIZE"));
  task.one_host = Text("MPI_LOCALNRANKS") == Text("PMI_SIZE");
  if (in_step) ReadSlurmStep(task);
  return task;
}

absl::StatusOr<SchedulerTask> ReadSlurmTask() {
  GW_ASSIGN_OR_RETURN(SchedulerTask task, ReadPlace("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"));
  // With --mpi=pmi2, srun sets these too. If they differ, either launcher may be the inner one.
  for (const auto& [name, own] : {std::pair{"PMI_SIZE", task.size}, {"PMI_RANK", task.rank}}) {
    if (const std::string other = Text(name); !other.empty() && other != absl::StrCat(own)) {
      return Invalid("Slurm says that this is task ", task.rank, " of ", task.size, ", but ", name,
                     " is ", other,
                     "; start the tasks with srun, with PMI_RANK and PMI_SIZE unset");
    }
  }
  task.one_host = Text("SLURM_STEP_NUM_NODES") == "1";
  ReadSlurmStep(task);
  return task;
}

}  // namespace

absl::StatusOr<std::optional<SchedulerTask>> SchedulerTask::FromEnvironment() {
  // Slurm comes last, since mpirun within an allocation passes on the variables of Slurm's tasks.
  if (!Text("OMPI_COMM_WORLD_SIZE").empty()) return ReadOpenMpiTask();
  const bool in_step = !Text("SLURM_STEP_NUM_TASKS").empty();
  if (!Text("MPI_LOCALNRANKS").empty()) return ReadHydraTask(in_step);
  if (in_step) return ReadSlurmTask();
  return std::nullopt;
}

}  // namespace gradwire
