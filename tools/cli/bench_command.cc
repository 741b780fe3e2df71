#include <unistd.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "common/base/clock.h"
#include "common/base/environment.h"
#include "common/base/flags.h"
#include "common/base/machine.h"
#include "common/base/report.h"
#include "common/transport/transport.h"
#include "tools/bench/all_reduce.h"
#include "tools/bench/dense.h"
#include "tools/bench/sparse.h"
#include "tools/cli/commands.h"
#include "tools/launch/launcher.h"
#include "tools/launch/run_folder.h"
#include "trainer/job/recipe.h"

namespace gradwire {
namespace {

constexpr char kProgram[] = "gradwire bench";
constexpr char kUsage[] = R"(Usage: gradwire bench dense|sparse|all_reduce [FLAGS]

Starts processes on this machine, times their steps, and prints one line of JSON. dense pushes a
gradient and gets the new weights. sparse fills a table, and then pulls and updates the rows of
batches of ids. all_reduce sums a float32 array in place.)";
// Set for the ranks, which are this same command: when they were launched, and the run's folder.
constexpr char kLaunched[] = "GRADWIRE_BENCH_LAUNCHED", kFolder[] = "GRADWIRE_BENCH_FOLDER";

struct Bench {
  void AddTo(FlagSet& flags) {
    flags.Add("workers", &launch.trainers, "The number of ranks.");
    flags.Add("trainers", &launch.trainers, "The same as --workers.");
    flags.Add("steps", &timing.steps, "Timed steps.");
    flags.Add("warmup", &timing.warmup, "Untimed steps after the first.");
    flags.Add("transport", &transport, "tcp, grpc, or auto to share memory.");
    flags.BeginSection("Flags of dense and all_reduce");
    flags.Add("size", &size,
              "Of the array, in bytes or with KB, MB or GB, which are powers of 1024.");
    flags.BeginSection("Flags of dense and sparse");
    flags.Add("pservers", &launch.pservers, "The number of pservers.");
    flags.Add("mode", &mode, "async or sync. [sync for dense, async for sparse]");
    flags.BeginSection("Flags of dense");
    flags.Add("compression", &dense.compression, "none, fp16, bf16, int8 or topk:FRACTION.");
    flags.Add("block_bytes", &dense.block_bytes, "The size of a block.");
    flags.BeginSection("Flags of sparse");
    flags.Add("rows", &sparse.rows, "Of the table.");
    flags.Add("width", &sparse.width, "Of a row.");
    flags.Add("ids", &sparse.ids, "In each trainer's batch.");
    flags.Add("zipf", &sparse.zipf, "The exponent of the ids' distribution; 0 makes it uniform.");
    flags.Add("optimizer", &sparse.job.optimizer, "sgd, adagrad, adam or ftrl.");
  }

  absl::Status Resolve(const FlagSet& flags) {
    if (workload != "dense" && workload != "sparse" && workload != "all_reduce") {
      return Invalid("the workload must be dense, sparse or all_reduce");
    }
    for (const FlagSet::Given& flag : flags.given()) {
      if (!absl::StartsWith(flag.section, "Flags of ") || absl::StrContains(flag.section, workload))
        continue;
      return Invalid("--", flag.name, " is not for ", workload);
    }
    GW_ASSIGN_OR_RETURN(bytes, ParseBytes("size", size, sizeof(float)));
    GW_RETURN_IF_ERROR(CheckRange("workers", launch.trainers, 1, kMaxTrainers));
    GW_RETURN_IF_ERROR(CheckRange("pservers", launch.pservers, 1, kMaxPservers));
    GW_RETURN_IF_ERROR(CheckRange("steps", timing.steps, 1, 1 << 24));
    GW_RETURN_IF_ERROR(CheckRange("warmup", timing.warmup, 0, 1 << 24));
    GW_RETURN_IF_ERROR(CheckRange("rows", sparse.rows, 1, int64_t{1} << 32));
    GW_RETURN_IF_ERROR(CheckRange("width", sparse.width, 1, 1024));
    GW_RETURN_IF_ERROR(CheckRange("ids", sparse.ids, 1, 1 << 21));
    if (sparse.zipf != 0 && !(sparse.zipf > 1 && sparse.zipf <= 10)) {
      return Invalid("--zipf must be 0, or above 1 and at most 10");
    }
    GW_RETURN_IF_ERROR(ParseRoute(transport).status());
    dense.transport = sparse.job.transport = transport;
    GW_RETURN_IF_ERROR(ParseCompression(dense.compression).status());
    if (flags.Has("mode")) {
      GW_RETURN_IF_ERROR(CheckChoice("mode", mode, {"async", "sync"}));
      dense.mode = sparse.job.mode = mode;
    }
    if (workload == "all_reduce") launch.pservers = 0;
    return ValidateRecipe(sparse.job);
  }

  std::string workload;
  LaunchOptions launch{
      .pservers = 2, .trainers = 2, .command = {"/proc/self/exe", "bench"}, .quiet = true};
  Timing timing;
  std::string transport = "tcp";
  std::string mode;
  std::string size = "1MB";
  int64_t bytes = 0;
  JobOptions dense;
  SparseBench sparse;
};

absl::StatusOr<Figures> RunWithPservers(const Bench& bench, const collective::Group& world) {
  std::optional<std::vector<std::string>> endpoints;
  GW_RETURN_IF_ERROR(ReadVariable(env::kEndpoints, endpoints));
  if (!endpoints) return Invalid(kLaunched, " is for the benchmark's own processes");
  SessionOptions cluster{*endpoints, uint32_t(world.rank()), uint32_t(world.size())};
  GW_ASSIGN_OR_RETURN(cluster.access, Access::Resolve({}));
  Timing timing = bench.timing;
  const char* folder = std::getenv(kFolder);
  for (size_t i = 0; folder != nullptr && i < endpoints->size(); ++i) {
    GW_ASSIGN_OR_RETURN(const std::string pid,
                        ReadFile(absl::StrCat(folder, "/pserver-", i, ".pid")));
    timing.pservers.emplace_back(absl::StripAsciiWhitespace(pid));
  }
  return bench.workload == "sparse"
             ? RunSparseBench(bench.sparse, timing, cluster, world)
             : RunDenseBench(bench.bytes, bench.dense, timing, cluster, world);
}

absl::Status RunRank(const Bench& bench) {
  TuneAllocatorForStreams();
  const PollingChoice polling(bench.launch.pservers + bench.launch.trainers);
  GW_ASSIGN_OR_RETURN(auto options, collective::Options::FromEnvironment());
  options.transport = bench.transport;
  GW_ASSIGN_OR_RETURN(const auto communicator, collective::Communicator::Connect(options));
  const collective::Group& world = communicator->world();
  GW_ASSIGN_OR_RETURN(const Figures figures,
                      bench.workload == "all_reduce"
                          ? RunAllReduceBench(bench.bytes, bench.timing, world)
                          : RunWithPservers(bench, world));
  if (world.rank() == 0) Print(figures.dump());
  return absl::OkStatus();
}

absl::Status RunRanks(Keeper& keeper, LaunchOptions launch) {
  RunFolder folder;
  GW_RETURN_IF_ERROR(folder.Create(keeper, ""));
  launch.environment[kFolder] = launch.folder = folder.path();
  launch.environment[kLaunched] = absl::StrFormat("%.6f", MonotonicSeconds());
  const absl::Status status = Launch(keeper, launch);
  folder.KeepIfChildFailed(status);
  GW_RETURN_IF_ERROR(status);
  GW_ASSIGN_OR_RETURN(const std::string line, ReadFile(folder.path() + "/trainer-0.log"));
  keeper.Write(STDOUT_FILENO, line);
  return absl::OkStatus();
}

}  // namespace

int BenchCommand(const std::vector<std::string>& arguments) {
  Bench bench;
  FlagSet flags(kProgram, kUsage);
  bench.AddTo(flags);
  const bool named = !arguments.empty() && !absl::StartsWith(arguments[0], "-");
  if (named) bench.workload = arguments[0];
  std::optional<double> launched;
  const auto resolve = [&] {
    GW_RETURN_IF_ERROR(bench.Resolve(flags));
    return ReadVariable(kLaunched, launched);
  };
  if (const auto exit = flags.Parse(absl::MakeSpan(arguments).subspan(named), resolve))
    return *exit;
  if (launched) {
    bench.timing.launched = *launched;
    return ReportOutcome(kProgram, RunRank(bench));
  }
  bench.launch.command.insert(bench.launch.command.end(), arguments.begin(), arguments.end());
  return Keeper::Run(
      [&](Keeper& keeper) { return keeper.Report(kProgram, RunRanks(keeper, bench.launch)); });
}

}  // namespace gradwire
