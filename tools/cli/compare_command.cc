#include <unistd.h>

#include <cmath>

#include "common/base/environment.h"
#include "common/base/report.h"
#include "common/plan/limits.h"
#include "tools/cli/cluster_flags.h"
#include "tools/cli/commands.h"
#include "tools/compare/reports.h"
#include "tools/launch/run_folder.h"
#include "trainer/job/output_paths.h"

namespace gradwire {
namespace {

constexpr char kProgram[] = "gradwire compare";
constexpr char kUsage[] = R"(Usage: gradwire compare --pservers=2 --trainers=2 JOB_FLAGS
       gradwire compare --pservers=2 --trainers=2 [--steps=7] -- COMMAND...

Runs a job in one process and then distributed, for 7 steps unless told otherwise. It exits with
status 1 if any loss or any final weight differs by more than --delta, or with --slices in any
bit. COMMAND is a trainer program built on Gradwire.)";
constexpr int64_t kDefaultSteps = 7;

struct CompareFlags {
  double delta = 1e-3;
  std::string report;
  ClusterFlags cluster{ClusterFlags::kCompare};
};

absl::StatusOr<RunResult> RunOnce(Keeper& keeper, LaunchOptions launch, const std::string& folder) {
  // What an earlier run left in --run_dir must not stand in for this one's results.
  for (const char* name : {env::kCompareMetricsFile, env::kCompareModelFile}) {
    unlink(absl::StrCat(folder, "/", name).c_str());
  }
  launch.folder = folder;
  launch.quiet = true;
  launch.pservers_must_serve = true;
  launch.environment[env::kCompareDir] = folder;
  GW_RETURN_IF_ERROR(Launch(keeper, launch));
  absl::StatusOr<RunResult> result = ReadRunResult(folder);
  if (!absl::IsNotFound(result.status())) return result;
  return Invalid(launch.command[0],
                 " left no results; it must use gradwire::TrainerMain or "
                 "gradwire.torch.DistributedOptimizer, or write ",
                 env::kCompareMetricsFile, " and ", env::kCompareModelFile, " into $",
                 env::kCompareDir);
}

absl::StatusOr<Comparison> RunBoth(Keeper& keeper, const CompareFlags& flags,
                                   const std::string& folder) {
  LaunchOptions distributed = flags.cluster.launch;
  distributed.environment[env::kCompareSteps] =
      absl::StrCat(flags.cluster.job.steps.value_or(kDefaultSteps));
  LaunchOptions local = distributed;
  local.pservers = 0;
  local.trainers = 1;
  local.alone = true;

  const absl::StatusOr<RunResult> first = RunOnce(keeper, local, folder + "/local");
  GW_RETURN_IF_ERROR(Annotate(first.status(), "the local run"));
  const absl::StatusOr<RunResult> second = RunOnce(keeper, distributed, folder + "/distributed");
  GW_RETURN_IF_ERROR(Annotate(second.status(), "the distributed run"));
  return Compare(*first, *second, flags.delta);
}

// Returns whether the comparison passed.
absl::StatusOr<bool> Run(Keeper& keeper, const CompareFlags& flags,
                         const std::string& command_line) {
  if (!flags.report.empty()) GW_RETURN_IF_ERROR(Annotate(CheckWritable(flags.report), "--report"));
  RunFolder folder;
  GW_RETURN_IF_ERROR(folder.Create(keeper, flags.cluster.run_dir));
  const LaunchOptions& launch = flags.cluster.launch;
  keeper.Write(STDOUT_FILENO,
               absl::StrCat("comparing one process with ", Count(launch.pservers, "pserver"),
                            " and ", Count(launch.trainers, "trainer"), "\n"));
  const absl::StatusOr<Comparison> comparison = RunBoth(keeper, flags, folder.path());
  folder.KeepIfChildFailed(comparison.status());
  GW_RETURN_IF_ERROR(comparison.status());
  keeper.Write(STDOUT_FILENO, TextReport(*comparison) + "\n");
  if (!flags.report.empty()) {
    GW_RETURN_IF_ERROR(WriteFileAtomically(flags.report, {HtmlReport(*comparison, command_line)}));
  }
  return comparison->passed();
}

}  // namespace

int CompareCommand(const std::vector<std::string>& arguments) {
  CompareFlags compare;
  FlagSet flags(kProgram, kUsage);
  flags.Add("delta", &compare.delta, "The largest absolute difference that passes.");
  flags.Add("report", &compare.report, "An HTML file for the curves.");
  compare.cluster.AddTo(flags);
  const auto resolve = [&] {
    if (!std::isfinite(compare.delta) || compare.delta < 0) {
      return Invalid("--delta must be finite and not negative");
    }
    if (compare.cluster.launch.command.empty()) {
      GW_RETURN_IF_ERROR(CheckRange("pservers", compare.cluster.launch.pservers, 1, kMaxPservers));
    }
    GW_RETURN_IF_ERROR(compare.cluster.Resolve(flags, "steps"));
    const JobOptions& job = compare.cluster.job;
    if (job.mode != "sync" && job.local_steps != 1 && compare.cluster.launch.trainers > 1) {
      return Invalid("only --mode=sync equals a local run; judge the other modes by accuracy");
    }
    return ValidateOutputPaths(compare.cluster.job, {.outputs = {{"report", compare.report}}});
  };
  if (const auto exit = flags.Parse(arguments, resolve)) return *exit;
  return Keeper::Run([&](Keeper& keeper) {
    const auto passed =
        Run(keeper, compare, absl::StrCat(kProgram, " ", absl::StrJoin(arguments, " ")));
    if (!passed.ok()) return keeper.Report(kProgram, passed.status());
    return *passed ? 0 : kExitFailure;
  });
}

}  // namespace gradwire
