#include <google/protobuf/stubs/logging.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/report.h"
#include "common/job/roles.h"
#include "tools/cli/commands.h"
#include "tools/launch/job_files.h"
#include "tools/status/exporter.h"
#include "tools/status/formats.h"

namespace gradwire {
namespace {

constexpr char kProgram[] = "gradwire status";
constexpr char kUsage[] = R"(Usage: gradwire status --endpoints=A,B [--json]
       gradwire status --run_dir=FOLDER [--prometheus=HOST:PORT]
       gradwire status --token_file=FILE --write_tls=FOLDER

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
    flags.Add("alive", &alive,
              "Print nothing, and exit with 0 if every pserver answers, even if only to refuse the "
              "credentials. It is for liveness probes.");
    flags.Add("write_tls", &write_tls,
              "Ask nobody, and write the token's ca.crt, job.crt and job.key into this folder, for "
              "Prometheus or a stock gRPC client on another host.");
    AddAccessFlags(flags, access.options);
  }

  absl::Status Resolve() {
    GW_RETURN_IF_ERROR(CheckTimeoutFlag(timeout));
    if (json + alive + !prometheus.empty() + !write_tls.empty() > 1)
      return Invalid("give only one of --json, --prometheus, --alive and --write_tls");
    GW_ASSIGN_OR_RETURN(endpoints, FindJob(run_dir, job, access.options));
    if (endpoints.empty() && write_tls.empty())
      return Invalid("--endpoints or --run_dir is required");
    const absl::StatusOr<Access> loaded = Access::Resolve(access.options);
    // A probe must not fail while its files are being replaced.
    if (!loaded.ok() && !alive) return loaded.status();
    access = loaded.value_or(Access());
    if (!write_tls.empty() && (!access.has_token() || access.has_tls()))
      return Invalid("--write_tls is for a job that has a --token_file and no certificates");
    if (prometheus.empty()) return absl::OkStatus();
    const absl::StatusOr<Endpoint> address = ParseEndpoint(prometheus);
    return Annotate(address.ok() ? access.CheckListen(*address) : address.status(), "--prometheus");
  }

  // An exporter outlasts resizes, so it asks the launcher again who the pservers are.
  JobStatus Ask() const {
    AccessOptions unused;
    return Survey(FindJob(run_dir, job, unused).value_or(endpoints), access, timeout);
  }

  std::vector<std::string> endpoints;
  JobPosition job;
  std::string run_dir;
  absl::Duration timeout = absl::Seconds(3);
  bool json = false;
  bool alive = false;
  std::string prometheus;
  std::string write_tls;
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

int Probe(const StatusFlags& own) {
  const std::vector<std::string>& endpoints = own.endpoints;
  int exit = 0;
  for (size_t i = 0;
       const absl::Status& verdict : ProbeLiveness(endpoints, own.access, own.timeout))
    exit |= ReportOutcome(kProgram, Annotate(verdict, "the pserver at " + endpoints[i++]));
  return exit;
}

absl::Status WriteTls(const TlsIdentity& identity, const std::string& folder) {
  // The key opens the job as the token does, so it must not take an older file's mode either.
  umask(S_IRWXG | S_IRWXO);
  unlink((folder + "/job.key").c_str());
  GW_RETURN_IF_ERROR(WriteFileAtomically(folder + "/ca.crt", {identity.authority}));
  GW_RETURN_IF_ERROR(WriteFileAtomically(folder + "/job.crt", {identity.certificate}));
  return WriteFileAtomically(folder + "/job.key", {identity.key});
}

}  // namespace

int StatusCommand(const std::vector<std::string>& arguments) {
  StatusFlags own;
  FlagSet flags(kProgram, kUsage);
  own.AddTo(flags);
  if (const auto exit = flags.Parse(arguments, [&] { return own.Resolve(); })) return *exit;
  // An answer that does not parse is reported as a status.
  google::protobuf::SetLogHandler(nullptr);
  if (!own.write_tls.empty())
    return ReportOutcome(kProgram, WriteTls(own.access.Identity(), own.write_tls));
  if (own.alive) return Probe(own);
  if (own.prometheus.empty()) return Show(own);
  return ReportOutcome(kProgram, ServeMetrics(*ParseEndpoint(own.prometheus), own.access,
                                              [&] { return AsMetrics(own.Ask()); }));
}

}  // namespace gradwire
