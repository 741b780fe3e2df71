#include <fcntl.h>
#include <google/protobuf/stubs/logging.h>

#include "common/base/report.h"
#include "common/plan/limits.h"
#include "tools/cli/cluster_flags.h"
#include "tools/cli/commands.h"
#include "tools/schedulers/meeting.h"
#include "tools/schedulers/task.h"

namespace gradwire {
namespace {

constexpr char kProgram[] = "gradwire run";
constexpr char kUsage[] = R"(Usage: srun -n 4 gradwire run --pservers=2 JOB_FLAGS
       mpirun -n 4 gradwire run --pservers=2 -- COMMAND...

Becomes a pserver or a trainer, as the task's number says. --pservers of the tasks are pservers, and
the rest are trainers. Under Paddle's launchers it goes by TRAINING_ROLE and their other variables.)";

class Runner {
 public:
  void AddTo(FlagSet& flags) {
    flags.Add(
        "master", &master_,
        "The host of task 0, where the tasks meet. [$MASTER_ADDR, or what the scheduler says]");
    flags.Add("port", &port_,
              "The port at which they meet. [$MASTER_PORT, or one that follows from the job's id]");
    flags.Add("listen", &listen_,
              "The host to bind. [$GRADWIRE_LISTEN, or this one's address toward task 0]");
    flags.Add("advertise", &advertise_,
              "The host by which the others reach this task. [$GRADWIRE_ADVERTISE, or the same]");
    cluster_.AddTo(flags);
  }

  absl::Status Resolve(const FlagSet& flags) {
    GW_ASSIGN_OR_RETURN(role_, ReadRole());
    GW_RETURN_IF_ERROR(ReadVariable(env::kTimeout, launch_.timeout));
    GW_RETURN_IF_ERROR(ReadVariable(env::kMasterAddr, master_));
    GW_RETURN_IF_ERROR(ReadVariable(env::kMasterPort, port_));
    GW_RETURN_IF_ERROR(ReadVariable(env::kListen, listen_));
    GW_RETURN_IF_ERROR(ReadVariable(env::kAdvertise, advertise_));
    if (role_ != Role::kUnknown) {
      JobPosition job;
      GW_RETURN_IF_ERROR(job.ReadEndpoints());
      if (!job.endpoints) return Invalid(env::kPaddleRole, " needs ", env::kPaddleEndpoints);
      const int listed = job.endpoints->size();
      if (std::exchange(launch_.pservers, listed) != listed && flags.Has("pservers"))
        return Invalid("--pservers differs from the ", listed, " in ", env::kPaddleEndpoints);
      return cluster_.Resolve(flags);
    }
    GW_ASSIGN_OR_RETURN(const std::optional<SchedulerTask> task, SchedulerTask::FromEnvironment());
    if (!task) {
      return Invalid("start it with srun or mpirun, or set ", env::kPaddleRole,
                     "; on one machine, use `gradwire launch`");
    }
    if (launch_.pservers >= task->size) {
      return Invalid("--pservers=", launch_.pservers, " leaves no trainer among ",
                     Count(task->size, "task"));
    }
    launch_.trainers = task->size - std::max(0, launch_.pservers);
    GW_RETURN_IF_ERROR(cluster_.Resolve(flags));
    return ResolveMeeting(*task);
  }

  // It returns only an error.
  absl::Status Run() {
    Environment environment = launch_.environment;
    environment.merge(AccessVariables(launch_.access));
    if (role_ == Role::kUnknown) return RunTask(std::move(environment));
    if (role_ == Role::kPserver)
      return BecomePserver({.timeout = launch_.timeout}, "", listen_.value_or(""),
                           launch_.checkpoint_dir, environment);
    if (launch_.timeout) environment[env::kTimeout] = absl::FormatDuration(*launch_.timeout);
    if (port_) environment[env::kMasterPort] = absl::StrCat(*port_);
    environment.insert(
        {{env::kMasterAddr, master_}, {env::kListen, listen_}, {env::kAdvertise, advertise_}});
    return Become(launch_.command, environment);
  }

 private:
  absl::Status ResolveMeeting(const SchedulerTask& task) {
    if (master_ && !task.one_host && AllLoopback({Endpoint{*master_}.ToString()}))
      return Invalid("--master or ", env::kMasterAddr, " is ", *master_,
                     ", but the tasks are on several hosts");
    tasks_ = {.rank = task.rank,
              .world_size = task.size,
              .master_addr = master_.value_or(task.one_host ? "127.0.0.1" : task.first_host),
              .master_port = port_.value_or(task.port),
              .timeout = launch_.timeout.value_or(kDefaultTimeout),
              .listen = listen_.value_or(""),
              .advertise = advertise_.value_or("")};
    if (tasks_.master_addr.empty())
      return Invalid("the scheduler does not say where task 0 runs; give --master");
    if (!port_ && task.port == 0)
      return Invalid(
          "the scheduler gives the job no id from which a port could follow; give --port");
    return CheckRange("port", tasks_.master_port, 1, 65535);
  }

  absl::Status RunTask(Environment environment) {
    absl::StatusOr<Assignment> own = Meet(tasks_, cluster_.access, launch_.pservers);
    GW_RETURN_IF_ERROR(Annotate(
        own.status(), absl::StrCat("task ", tasks_.rank, " could not meet the others at --master=",
                                   tasks_.master_addr, " --port=", tasks_.master_port)));
    own->job.timeout = launch_.timeout;
    if (!own->job.trainer_id) {
      // The pserver inherits it, so that the port is never free for another program.
      fcntl(own->port.socket.get(), F_SETFD, 0);
      return BecomePserver(own->job, own->address.ToString(), own->listen, launch_.checkpoint_dir,
                           environment);
    }
    environment.merge(TrainerVariables(own->job));
    environment[env::kLocalRank] = absl::StrCat(own->local_rank);
    environment[env::kMasterAddr] = own->master.host;
    environment[env::kMasterPort] = absl::StrCat(own->master.port);
    environment[env::kListen] = own->listen;
    environment[env::kAdvertise] = own->address.host;
    if (std::getenv(env::kThreads) == nullptr)
      environment[env::kThreads] = absl::StrCat(own->threads);
    // mpirun gives each task a terminal, even when its own output goes to a file.
    if (std::getenv(env::kProgress) == nullptr) environment[env::kProgress] = "lines";
    return Become(launch_.command, environment);
  }

  ClusterFlags cluster_{ClusterFlags::kRun};
  LaunchOptions& launch_ = cluster_.launch;
  std::optional<std::string> master_, listen_, advertise_;
  std::optional<int> port_;
  Role role_ = Role::kUnknown;
  collective::Options tasks_;
};

}  // namespace

int RunCommand(const std::vector<std::string>& arguments) {
  Runner runner;
  FlagSet flags(kProgram, kUsage);
  runner.AddTo(flags);
  if (const auto exit = flags.Parse(arguments, [&] { return runner.Resolve(flags); })) return *exit;
  // A message that does not parse is reported as a status.
  google::protobuf::SetLogHandler(nullptr);
  return ReportOutcome(kProgram, runner.Run());
}

}  // namespace gradwire
