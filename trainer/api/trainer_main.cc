#include <google/protobuf/stubs/logging.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "common/base/environment.h"
#include "common/base/report.h"
#include "common/job/programs.h"
#include "common/process/startup.h"
#include "common/process/stop_signals.h"
#include "common/transport/endpoint.h"
#include "common/transport/transport.h"
#include "gradwire/gradwire.h"
#include "trainer/job/job_flags.h"
#include "trainer/job/output_paths.h"
#include "trainer/job/train.h"

namespace gradwire {
namespace {

constexpr char kUsage[] = R"( [--endpoints=A,B --trainer_id=0 --trainers=2] JOB_FLAGS

Trains a model: as one of a job's trainers, or with no endpoints in this process alone.)";

struct PlaceFlags : JobPosition {
  std::optional<std::string> listen;
  std::optional<std::string> advertise;
  AccessOptions access;
};

void AddClusterFlags(FlagSet& flags, PlaceFlags& cluster) {
  flags.BeginSection("Cluster flags");
  flags.Add("endpoints", &cluster.endpoints,
            "Every pserver's host:port, in the same order for all processes. [$GRADWIRE_ENDPOINTS, "
            "or $PADDLE_PSERVERS_IP_PORT_LIST]");
  flags.Add("trainer_id", &cluster.trainer_id,
            "This trainer's id, from 0. With --slices, one that has none or a new one joins the "
            "running job. [$RANK, or $PADDLE_TRAINER_ID]");
  flags.Add(
      "trainers", &cluster.trainers,
      "The number of trainers with which the job begins. [$WORLD_SIZE, or $PADDLE_TRAINERS_NUM]");
  flags.Add("timeout", &cluster.timeout,
            "How long to wait for a peer that is absent or silent. [$GRADWIRE_TIMEOUT, or 60s]");
  flags.Add("listen", &cluster.listen,
            "The host to bind for batch normalization's collectives. [$GRADWIRE_LISTEN, or this "
            "one's address toward the first pserver]");
  flags.Add("advertise", &cluster.advertise,
            "The host by which other trainers reach this one. [$GRADWIRE_ADVERTISE, or the same]");
}

absl::Status ResolveCluster(PlaceFlags flags, TrainRequest& request) {
  GW_RETURN_IF_ERROR(ReadVariable(env::kListen, flags.listen));
  GW_RETURN_IF_ERROR(ReadVariable(env::kAdvertise, flags.advertise));
  request.listen = flags.listen.value_or("");
  request.advertise = flags.advertise.value_or("");
  SessionOptions& cluster = request.cluster;
  const JobOptions& options = request.options;
  GW_RETURN_IF_ERROR(flags.ResolveTrainer(options.slices || IsRelaxed(options)));
  cluster.timeout = flags.timeout.value_or(kDefaultTimeout);
  if (!flags.endpoints) return absl::OkStatus();
  cluster.endpoints = *flags.endpoints;
  const bool asks_for_id = options.slices && !flags.trainer_id;
  cluster.trainer = asks_for_id ? kNoTrainerId : flags.trainer_id.value_or(0);
  cluster.trainers = flags.trainers.value_or(1);
  GW_RETURN_IF_ERROR(CheckTrainersFit(options, cluster.trainers));
  GW_ASSIGN_OR_RETURN(cluster.access, Access::Resolve(flags.access));
  std::optional<int> local_rank;
  GW_RETURN_IF_ERROR(ReadVariable(env::kLocalRank, local_rank));
  // Under a plain `srun`, nothing else tells a node's trainers apart.
  if (asks_for_id) GW_RETURN_IF_ERROR(ReadVariable("SLURM_LOCALID", local_rank));
  request.local_rank = std::max(0, local_rank.value_or(flags.trainer_id.value_or(0)));
  return absl::OkStatus();
}

// Paddle's launchers start one command for both roles.
absl::Status FollowRole(PlaceFlags& flags, const JobOptions& options) {
  if (flags.trainer_id) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const Role role, ReadRole());
  if (role != Role::kPserver) return absl::OkStatus();
  GW_RETURN_IF_ERROR(ReadVariable(env::kTimeout, flags.timeout));
  GW_RETURN_IF_ERROR(ReadVariable(env::kListen, flags.listen));
  Environment environment = AccessVariables(flags.access);
  if (!options.table_dir.empty()) environment["GRADWIRE_TABLE_DIR"] = options.table_dir;
  return BecomePserver(flags, "", flags.listen.value_or(""), options.checkpoint_dir, environment);
}

Progress ProgressStyle() {
  if (const char* style = std::getenv(env::kProgress)) {
    return absl::string_view(style) == "bar" ? Progress::kBar : Progress::kLines;
  }
  return isatty(STDOUT_FILENO) ? Progress::kBar : Progress::kLines;
}

// Under `gradwire compare`, the length that it asks for beats the program's defaults but not flags.
absl::Status FollowCompare(const FlagSet& flags, TrainRequest& request) {
  const char* folder = std::getenv(env::kCompareDir);
  if (folder == nullptr) return absl::OkStatus();
  request.extra_metrics = absl::StrCat(folder, "/", env::kCompareMetricsFile);
  request.extra_save = absl::StrCat(folder, "/", env::kCompareModelFile);
  if (!flags.Has("eval_data")) request.options.eval_data = "none";
  if (flags.Has("steps") || flags.Has("epochs")) return absl::OkStatus();
  request.options.steps = request.options.epochs = std::nullopt;
  return ReadVariable(env::kCompareSteps, request.options.steps);
}

// The first signal lets the trainer save a checkpoint, or tell its peers, who would otherwise wait
// out their timeout.
absl::Status Interruption() {
  if (StopSignal() == 0) return absl::OkStatus();
  return absl::CancelledError("stopped by " + SignalName(StopSignal()));
}

}  // namespace

int TrainerMain(int argc, char** argv, Job job) {
  const std::string name = std::filesystem::path(argv[0]).filename();
  PrepareProcess(name, Output::kProgress);
  TrainRequest request{.options = job.options, .data = job.data, .eval_data = job.eval_data};
  JobOptions& options = request.options;
  DropRecoveryUnderCompare(options);
  PlaceFlags cluster;
  FlagSet flags(name, absl::StrCat("Usage: ", name, kUsage));
  AddClusterFlags(flags, cluster);
  AddAccessFlags(flags, cluster.access);
  AddJobFlags(flags, options);
  const auto resolve = [&] {
    // A length on the command line replaces the program's own, whichever way that is given.
    if (flags.Has("steps") != flags.Has("epochs")) {
      (flags.Has("steps") ? options.epochs : options.steps).reset();
    }
    GW_RETURN_IF_ERROR(ReadJobVariables(options, GivenOptions(flags)).status());
    GW_RETURN_IF_ERROR(FollowRole(cluster, options));
    GW_RETURN_IF_ERROR(ResolveCluster(cluster, request));
    GW_RETURN_IF_ERROR(FollowCompare(flags, request));
    GW_RETURN_IF_ERROR(
        ValidateJobOptions(options, {.model = job.program.ok() && job.program->nodes().empty(),
                                     .data = job.data == nullptr,
                                     .pservers = int(request.cluster.endpoints.size())}));
    const AccessOptions& access = request.cluster.access.options;
    return ValidateOutputPaths(options, {.inputs = {{"token_file", access.token_file},
                                                    {"tls_ca", access.tls_ca},
                                                    {"tls_cert", access.tls_cert},
                                                    {"tls_key", access.tls_key}}});
  };
  if (const auto exit = flags.Parse(std::vector<std::string>(argv + 1, argv + argc), resolve)) {
    return *exit;
  }
  if (!job.program.ok()) return ReportOutcome(name, job.program.status());

  request.program = *std::move(job.program);
  request.progress = ProgressStyle();
  if (!options.threads && HasFixedBits(options)) options.threads = 1;
  if (!options.threads)
    options.threads =
        DefaultThreads(AllLoopback(request.cluster.endpoints) ? request.cluster.trainers : 1);
  TuneAllocatorForStreams();
  const PollingChoice polling(request.cluster.endpoints.size() + request.cluster.trainers);
  // A message that does not parse is reported as a status.
  google::protobuf::SetLogHandler(nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  AllowAllDescriptors();
  if (!request.cluster.endpoints.empty() || !options.checkpoint_dir.empty()) {
    CatchStopSignals();
    request.interruption = Interruption;
    // Without slices, SIGTERM stops the job, unless the trainer has been added to it.
    if (options.slices || !request.cluster.rank()) request.wants_to_leave = IsBeingTakenAway;
  } else {
    EndOnStopSignals();
  }
  return FinishProcess(ReportOutcome(name, Train(request)));
}

}  // namespace gradwire
