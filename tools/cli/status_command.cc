#include <google/protobuf/stubs/logging.h>
#include <unistd.h>

#include <csignal>

#include "common/base/report.h"
#include "common/cluster/membership.h"
#include "tools/cli/commands.h"
#include "tools/launch/job_files.h"
#include "tools/status/exporter.h"
#include "tools/status/formats.h"

namespace gradwire {
namespace {

constexpr char kProgram[] = "gradwire status";
constexpr char kUsage[] = R"(Usage: gradwire status --endpoints=A,B [--json]
       gradwire status --run_dir=FOLDER [--prometheus=HOST:PORT]

Shows each pserver's and trainer's step, memory and traffic, the tables' sizes, and who is being
waited for. It exits with status 1 if a pserver does not answer.)";

struct StatusFlags {
  void AddTo(FlagSet& flags) {
    flags.Add("endpoints", &job.endpoints, "The pservers to ask. [$GRADWIRE_ENDPOINTS]");
    flags.Add("run_dir", &run_dir,
              "That of a `gradwire launch`, which has the endpoints and the token.");
    flags.Add("timeout", &timeout, "How long to wait for an answer.");
    flags.Add("json", &json, "Print one line of JSON.");
    flags.Add("prometheus", &prometheus,
              "Stay, and serve the figures at this host:port, as /metrics.");
    AddAccessFlags(flags, access.options);
  }

  absl::Status Resolve() {
    GW_RETURN_IF_ERROR(CheckTimeoutFlag(timeout));
    if (!run_dir.empty()) {
      if (job.endpoints) return Invalid("give --endpoints or --run_dir, not both");
      const auto endpoints = JobFiles(run_dir).Read(access.options);
      GW_RETURN_IF_ERROR(Annotate(endpoints.status(), "--run_dir"));
      job.endpoints = *endpoints;
    }
    GW_RETURN_IF_ERROR(job.ReadEndpoints());
    if (!job.endpoints) return Invalid("--endpoints or --run_dir is required");
    GW_ASSIGN_OR_RETURN(access, Access::Resolve(access.options));
    if (prometheus.empty()) return absl::OkStatus();
    if (json) return Invalid("give --json or --prometheus, not both");
    const absl::StatusOr<Endpoint> address = ParseEndpoint(prometheus);
    return Annotate(address.ok() ? access.CheckListen(*address) : address.status(), "--prometheus");
  }

  JobStatus Ask() const {
    return Survey(job.endpoints.value_or(std::vector<std::string>()), access, timeout);
  }

  Membership job;
  std::string run_dir;
  absl::Duration timeout = absl::Seconds(3);
  bool json = false;
  std::string prometheus;
  Access access;
};

int Show(const StatusFlags& own) {
  const JobStatus job = own.Ask();
  int exit = ReportOutcome(
      kProgram, WriteAll(STDOUT_FILENO, own.json ? AsJson(job) : AsText(job), "standard output"));
  for (const JobStatus::Pserver& pserver : job.pservers) {
    exit |= ReportOutcome(
        kProgram,
        Annotate(pserver.error, absl::StrCat("pserver ", pserver.id, " (", pserver.endpoint, ")")));
  }
  return exit;
}

}  // namespace

int StatusCommand(const std::vector<std::string>& arguments) {
  StatusFlags own;
  FlagSet flags(kProgram, kUsage);
  own.AddTo(flags);
  if (const auto exit = flags.Parse(arguments, [&] { return own.Resolve(); })) return *exit;
  // An answer that does not parse is reported as a status.
  google::protobuf::SetLogHandler(nullptr);
  if (own.prometheus.empty()) return Show(own);
  std::signal(SIGPIPE, SIG_IGN);
  return ReportOutcome(kProgram, ServeMetrics(*ParseEndpoint(own.prometheus), own.access,
                                              [&] { return AsMetrics(own.Ask()); }));
}

}  // namespace gradwire
