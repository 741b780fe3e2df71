#include "tools/schedulers/meeting.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "collective/rendezvous.h"
#include "common/base/cgroup.h"
#include "common/base/environment.h"

namespace gradwire {
namespace {

absl::Status ChooseHosts(collective::Options& tasks) {
  GW_RETURN_IF_ERROR(AwaitName(tasks.master_addr, tasks.timeout));
  // Debian gives a machine's own name a loopback address, where no other machine could reach it.
  if (collective::NamedHost(tasks).empty() && !ReachesBeyondLoopback(tasks.master_addr) &&
      !AllLoopback({Endpoint{tasks.master_addr}.ToString()})) {
    tasks.advertise = tasks.master_addr;
    if (tasks.listen.empty()) tasks.listen = "0.0.0.0";
  }
  GW_ASSIGN_OR_RETURN(tasks.advertise, collective::AdvertisedHost(tasks));
  return absl::OkStatus();
}

TaskResources OwnResources(const Endpoint& address) {
  TaskResources own{address};
  // Slurm sets this for the tasks that it gives GPUs. A value that names none means none.
  std::string gpus;
  ReadText("CUDA_VISIBLE_DEVICES", gpus);
  own.has_gpu = !gpus.empty() && gpus != "-1" && gpus != "NoDevFiles";
  // The call fails only on a machine with more cores than the set can hold.
  if (sched_getaffinity(0, sizeof own.cores, &own.cores) != 0)
    std::memset(&own.cores, 0xff, sizeof own.cores);
  return own;
}

// The meeting passes on one address for each task, so the resources travel as
// "HOST,GPU,CORES:PORT".
std::string Encode(const TaskResources& task) {
  absl::string_view cores(reinterpret_cast<const char*>(&task.cores), sizeof task.cores);
  cores = cores.substr(0, cores.find_last_not_of('\0') + 1);
  const std::string host = absl::StrCat(task.address.host, task.has_gpu ? ",gpu," : ",cpu,",
                                        absl::BytesToHexString(cores));
  return Endpoint{host, task.address.port}.ToString();
}

absl::StatusOr<TaskResources> Decode(const std::string& text) {
  GW_ASSIGN_OR_RETURN(const Endpoint whole, ParseEndpoint(text));
  const std::vector<std::string> parts = absl::StrSplit(whole.host, ',');
  if (parts.size() != 3) return Refused("the process at ", text, " is no task of `gradwire run`");
  TaskResources task{{parts[0], whole.port}, parts[1] == "gpu"};
  absl::HexStringToBytes(parts[2]).copy(reinterpret_cast<char*>(&task.cores), sizeof task.cores);
  return task;
}

// Returns for each task whether it is a pserver.
std::vector<bool> ChoosePservers(const std::vector<TaskResources>& tasks, int pservers) {
  std::vector<bool> chosen(tasks.size());
  for (const bool with_gpu : {false, true}) {
    const int candidates = std::ranges::count(tasks, with_gpu, &TaskResources::has_gpu);
    const int wanted = std::min(pservers, candidates);
    pservers -= wanted;
    int seen = 0;
    for (size_t task = 0; task < tasks.size(); ++task) {
      if (tasks[task].has_gpu != with_gpu) continue;
      chosen[task] = (seen + 1) * wanted / candidates > seen * wanted / candidates;
      ++seen;
    }
  }
  return chosen;
}

bool Overlap(const cpu_set_t& a, const cpu_set_t& b) {
  cpu_set_t both;
  CPU_AND(&both, &a, &b);
  return CPU_COUNT(&both) > 0;
}

}  // namespace

Assignment Assign(const std::vector<TaskResources>& tasks, int rank, int pservers, int64_t quota) {
  const std::vector<bool> is_pserver = ChoosePservers(tasks, pservers);
  const TaskResources& self = tasks[rank];
  Assignment own{.address = self.address};
  std::vector<std::string> endpoints;
  int trainers = 0, on_host = 0, on_cores = 0;
  for (int task = 0; task < std::ssize(tasks); ++task) {
    const Endpoint& address = tasks[task].address;
    if (is_pserver[task]) {
      endpoints.push_back(address.ToString());
      continue;
    }
    if (trainers == 0) own.master = address;
    if (task == rank) {
      own.job.trainer_id = trainers;
      own.local_rank = on_host;
    }
    ++trainers;
    if (address.host != self.address.host) continue;
    ++on_host;
    on_cores += Overlap(tasks[task].cores, self.cores);
  }
  own.job.endpoints = endpoints;
  own.job.trainers = trainers;
  if (on_cores > 0) {
    own.threads =
        std::max<int64_t>(1, std::min<int64_t>(CPU_COUNT(&self.cores) / on_cores, quota / on_host));
  }
  return own;
}

absl::StatusOr<Assignment> Meet(collective::Options tasks, const Access& access, int pservers) {
  GW_RETURN_IF_ERROR(ChooseHosts(tasks));
  const std::string listen = tasks.listen.empty() ? tasks.advertise : tasks.listen;
  GW_RETURN_IF_ERROR(access.CheckListen({listen}));
  GW_ASSIGN_OR_RETURN(PortReservation port, ReservePort({listen, 0}));
  const std::string introduction = Encode(OwnResources({tasks.advertise, port.port}));
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> introductions,
                      collective::ExchangeThroughMaster(tasks, access, introduction));
  std::vector<TaskResources> all;
  for (const std::string& text : introductions) {
    GW_ASSIGN_OR_RETURN(all.emplace_back(), Decode(text));
  }
  Assignment own = Assign(all, tasks.rank, pservers, ReadCgroupLimits().cores);
  own.listen = listen;
  own.port = std::move(port);
  return own;
}

}  // namespace gradwire
