#include <google/protobuf/stubs/logging.h>

#include <algorithm>
#include <csignal>
#include <filesystem>

#include "common/base/environment.h"
#include "common/base/file.h"
#include "common/base/flags.h"
#include "common/base/machine.h"
#include "common/base/report.h"
#include "common/job/roles.h"
#include "common/job/roster_file.h"
#include "common/process/startup.h"
#include "common/process/stop_signals.h"
#include "common/transport/endpoint.h"
#include "pserver/service/service.h"

namespace gradwire::pserver {
namespace {

constexpr char kProgram[] = "gradwire-pserver";
constexpr char kUsage[] =
    R"(Usage: gradwire-pserver --endpoints=A,B --current_endpoint=A --trainers=2

Holds one shard of a model and applies its updates. The trainers tell it what the model is. It exits
with status 0 when they have all finished, when a resize has drained it or on SIGTERM, and with 1
if the job fails.)";

struct Flags {
  ServerOptions server;
  std::string current_endpoint;
  JobPosition job;
  Access access;
  std::string listen;
  std::string ready_file;
  std::optional<int> id;
  std::optional<int> threads;
  std::string checkpoint_dir;
  std::string continue_from;
  std::optional<int> replicas;
  std::string for_trainers;
};

void AddFlags(FlagSet& set, Flags& flags) {
  set.Add("endpoints", &flags.job.endpoints,
          "Every pserver's host:port, in the same order for all processes. [$GRADWIRE_ENDPOINTS, "
          "or $PADDLE_PSERVERS_IP_PORT_LIST]");
  set.Add("current_endpoint", &flags.current_endpoint,
          "Which of --endpoints this pserver is. [$POD_IP:$PADDLE_PORT]");
  set.Add("pserver_id", &flags.id,
          "The id of a pserver that is not among --endpoints, and waits for `gradwire resize` to "
          "add it. Any other has its position there.");
  set.Add("trainers", &flags.job.trainers,
          "The number of trainers with which the job begins. [$PADDLE_TRAINERS_NUM]");
  set.Add("listen", &flags.listen,
          "The host:port to bind, if it is not --current_endpoint. With port 0 the kernel picks.");
  set.Add("ready_file", &flags.ready_file, "Holds the bound address for as long as it serves.");
  set.Add("timeout", &flags.server.timeout,
          "How long to wait for an absent or silent trainer. A trainer's shorter one wins.");
  set.Add("checkpoint_dir", &flags.checkpoint_dir,
          "The folder for checkpoints, which all pservers and trainers must share.");
  set.Add("fail_if_stopped", &flags.server.fail_if_stopped,
          "Exit with status 1 if a signal to any process stops the job before its end, so that a "
          "scheduler restarts it.");
  set.Add("replicas", &flags.replicas,
          "Copies of each shard. If it is given, the trainers must have the same.");
  set.Add("continue_from", &flags.continue_from,
          "The trainers' --continue_from, from which the pserver then reads its own part. If it "
          "cannot, trainer 0 sends that part. [$GRADWIRE_CONTINUE_FROM]");
  set.Add("table_dir", &flags.server.table_dir,
          "A folder on this machine's disk, for the rows beyond the job's --table_memory. "
          "[$GRADWIRE_TABLE_DIR]");
  for (const char* name : {"checkpoint_every", "checkpoint_interval"}) {
    set.Add(name, &flags.for_trainers,
            "Ignored, so that all processes can have the same cluster flags.");
  }
  set.Add("threads", &flags.threads,
          "Threads for updates, tables and streams. By default the cores, up to 8, shared among "
          "the job's processes if "
          "all endpoints are loopback.");
  AddAccessFlags(set, flags.access.options);
}

// Also fills in what follows from the flags.
absl::Status Resolve(Flags& flags) {
  ServerOptions& server = flags.server;
  GW_RETURN_IF_ERROR(flags.job.ReadPserver(flags.current_endpoint));
  server.endpoints = flags.job.endpoints.value_or(server.endpoints);
  GW_RETURN_IF_ERROR(CheckEndpointsFlag(server.endpoints));
  if (flags.current_endpoint.empty()) return Invalid("--current_endpoint is required");
  server.index =
      std::find(server.endpoints.begin(), server.endpoints.end(), flags.current_endpoint) -
      server.endpoints.begin();
  const int count = server.endpoints.size();
  const bool listed = int(server.index) < count;
  if (!listed && !flags.id) {
    return Invalid("--current_endpoint=", flags.current_endpoint,
                   " is not among --endpoints=", absl::StrJoin(server.endpoints, ","),
                   "; to bind another address than the trainers use, set --listen, and to add a "
                   "pserver to a running job, --pserver_id");
  }
  GW_RETURN_IF_ERROR(CheckRange("pserver_id", flags.id.value_or(server.index),
                                listed ? server.index : count, listed ? server.index : kMaxId - 1));
  server.index = flags.id.value_or(server.index);
  if (!flags.job.trainers) return Invalid("--trainers is required");
  GW_RETURN_IF_ERROR(CheckRange("trainers", *flags.job.trainers, 1, kMaxTrainers));
  server.trainers = *flags.job.trainers;
  if (flags.listen.empty()) flags.listen = flags.current_endpoint;
  const absl::StatusOr<Endpoint> listen = ParseEndpoint(flags.listen);
  GW_RETURN_IF_ERROR(Annotate(listen.status(), "--listen"));
  GW_ASSIGN_OR_RETURN(flags.access, Access::Resolve(flags.access.options));
  GW_RETURN_IF_ERROR(flags.access.CheckListen(*listen));
  GW_RETURN_IF_ERROR(CheckTimeoutFlag(server.timeout));
  if (!flags.threads) {
    const int sharers =
        AllLoopback(server.endpoints) ? server.endpoints.size() + server.trainers : 1;
    flags.threads = std::clamp(UsableCores() / sharers, 1, 8);
  }
  GW_RETURN_IF_ERROR(
      CheckRange("replicas", flags.replicas.value_or(1), 1, server.endpoints.size()));
  server.replicas = flags.replicas;
  if (!flags.checkpoint_dir.empty()) server.checkpoints.emplace(RealDisk(), flags.checkpoint_dir);
  // `gradwire compare` ignores the options for recovery.
  if (flags.continue_from.empty() && std::getenv(env::kCompareDir) == nullptr)
    ReadText("GRADWIRE_CONTINUE_FROM", flags.continue_from);
  if (!flags.continue_from.empty()) server.continue_from.emplace(RealDisk(), flags.continue_from);
  if (server.table_dir.empty()) ReadText("GRADWIRE_TABLE_DIR", server.table_dir);
  if (!server.table_dir.empty()) GW_RETURN_IF_ERROR(ScratchFile::Create(server.table_dir).status());
  ReadText(kRosterFileVariable, server.roster_file);
  server.boot_id = RandomId();
  server.tracer = std::make_shared<Tracer>(absl::StrCat("pserver ", server.index));
  server.memory_bytes = UsableMemoryBytes();
  server.memory_sharers = PserversOnThisMachine(server.endpoints, flags.current_endpoint);
  return CheckRange("threads", *flags.threads, 1, 1024);
}

std::atomic<Service*> running = nullptr;

void OnSignal(int signal) {
  if (Service* service = running)
    service->RequestStop(signal == SIGTERM ? "SIGTERM" : signal == SIGINT ? "SIGINT" : "SIGHUP");
}

absl::Status Serve(const Flags& flags, Service& service) {
  const absl::StatusOr<std::string> bound = service.Listen(flags.listen);
  if (!bound.ok()) {
    return Refused(bound.status().message(), " (this pserver is ", flags.current_endpoint,
                   " to the trainers; --listen sets the address to bind)");
  }
  const std::string address =
      *bound == flags.current_endpoint
          ? *bound
          : absl::StrCat(*bound, ", known to the trainers as ", flags.current_endpoint);
  Print(absl::StrCat("pserver ", flags.server.index, " listening on ", address));
  if (!flags.ready_file.empty()) {
    GW_RETURN_IF_ERROR(
        Annotate(WriteFileAtomically(flags.ready_file, {*bound, "\n"}), "--ready_file"));
  }
  absl::Status outcome = service.Run();
  // The next run's scripts must not take it for their own.
  if (std::error_code ignored; std::filesystem::is_regular_file(
          std::filesystem::symlink_status(flags.ready_file, ignored))) {
    std::filesystem::remove(flags.ready_file, ignored);
  }
  if (!absl::IsDeadlineExceeded(outcome)) return outcome;
  return TimedOut(outcome.message(), " (listening on ", address, ")");
}

int Main(const std::vector<std::string>& arguments) {
  PrepareProcess(kProgram, Output::kProgress);
  EndOnStopSignals();
  Flags flags;
  FlagSet set(kProgram, kUsage);
  AddFlags(set, flags);
  if (const auto exit = set.Parse(arguments, [&] { return Resolve(flags); })) return *exit;

  TuneAllocatorForStreams();
  AllowAllDescriptors();
  if (const absl::Status named = AwaitName(ParseEndpoint(flags.listen)->host, flags.server.timeout);
      !named.ok())
    return ReportOutcome(kProgram,
                         TimedOut(named.message(), " (--listen sets the address to bind)"));
  // A message that does not parse is reported as a status.
  google::protobuf::SetLogHandler(nullptr);
  Service service(
      flags.server, *flags.threads, [](const std::string& note) { Print(note); }, flags.access);
  running = &service;
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGTERM, OnSignal);
  std::signal(SIGINT, OnSignal);
  // Under nohup it stays ignored.
  if (std::signal(SIGHUP, OnSignal) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);
  const int status = ReportOutcome(kProgram, Serve(flags, service));
  running = nullptr;
  return FinishProcess(status);
}

}  // namespace
}  // namespace gradwire::pserver

int main(int argc, char** argv) { return gradwire::pserver::Main({argv + 1, argv + argc}); }
