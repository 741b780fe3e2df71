#include <unistd.h>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "common/base/clock.h"
#include "common/base/environment.h"
#include "common/base/flags.h"
#include "common/base/report.h"
#include "common/plan/limits.h"
#include "common/rpc/transport.h"
#include "tools/bench/all_reduce.h"
#include "tools/cli/commands.h"
#include "tools/launch/launcher.h"
#include "tools/launch/run_folder.h"

namespace gradwire {
namespace {

constexpr char kProgram[] = "gradwire bench";
constexpr char kUsage[] = R"(Usage: gradwire bench all_reduce [FLAGS]

Starts ranks on this machine, times their in-place sum of a float32 array, and prints one line of
JSON.)";
// Set for the ranks, which are this same command: when they were launched.
constexpr char kLaunched[] = "GRADWIRE_BENCH_LAUNCHED";

absl::StatusOr<int64_t> ParseSize(absl::string_view text) {
  const int shift = absl::EndsWithIgnoreCase(text, "KB")   ? 10
                    : absl::EndsWithIgnoreCase(text, "MB") ? 20
                    : absl::EndsWithIgnoreCase(text, "GB") ? 30
                                                           : 0;
  uint32_t number = 0;
  if (!absl::SimpleAtoi(text.substr(0, text.size() - (shift ? 2 : 0)), &number) ||
      (int64_t{number} << shift) < 4) {
    return Invalid("--size needs 4 bytes or more, such as 4096, 4KB or 256MB, not '", text, "'");
  }
  return int64_t{number} << shift;
}

absl::Status RunRank(const AllReduceBench& bench) {
  TuneAllocatorForStreams();
  GW_ASSIGN_OR_RETURN(const auto options, collective::Options::FromEnvironment());
  GW_ASSIGN_OR_RETURN(const auto communicator, collective::Communicator::Connect(options));
  GW_ASSIGN_OR_RETURN(const std::string line, RunAllReduceBench(bench, communicator->world()));
  if (!line.empty()) Print(line);
  return absl::OkStatus();
}

absl::Status RunRanks(Keeper& keeper, LaunchOptions launch) {
  RunFolder folder;
  GW_RETURN_IF_ERROR(folder.Create(""));
  launch.folder = folder.path();
  launch.environment[kLaunched] = absl::StrFormat("%.6f", MonotonicSeconds());
  const absl::Status status = Launch(keeper, launch);
  if (absl::IsAborted(status)) folder.Keep();
  GW_RETURN_IF_ERROR(status);
  GW_ASSIGN_OR_RETURN(const std::string line, ReadFile(folder.path() + "/trainer-0.log"));
  keeper.Write(STDOUT_FILENO, line);
  return absl::OkStatus();
}

}  // namespace

int BenchCommand(const std::vector<std::string>& arguments) {
  AllReduceBench bench;
  LaunchOptions launch{.trainers = 2, .command = {"/proc/self/exe", "bench"}, .quiet = true};
  std::string size = "1MB", transport = "tcp";
  std::optional<double> launched;
  FlagSet flags(kProgram, kUsage);
  flags.Add("size", &size,
            "Of the array, in bytes or with KB, MB or GB, which are powers of 1024.");
  flags.Add("workers", &launch.trainers, "The number of ranks.");
  flags.Add("trainers", &launch.trainers, "The same as --workers.");
  flags.Add("steps", &bench.steps, "Timed steps.");
  flags.Add("warmup", &bench.warmup, "Untimed steps after the first.");
  flags.Add("transport", &transport, "auto or tcp; both mean gRPC over TCP.");
  const bool named = !arguments.empty() && !absl::StartsWith(arguments[0], "-");
  const auto resolve = [&] {
    if (!named || arguments[0] != "all_reduce") return Invalid("the workload must be all_reduce");
    GW_ASSIGN_OR_RETURN(bench.bytes, ParseSize(size));
    GW_RETURN_IF_ERROR(CheckRange("workers", launch.trainers, 1, kMaxTrainers));
    GW_RETURN_IF_ERROR(CheckRange("steps", bench.steps, 1, 1 << 24));
    GW_RETURN_IF_ERROR(CheckRange("warmup", bench.warmup, 0, 1 << 24));
    GW_RETURN_IF_ERROR(CheckChoice("transport", transport, {"auto", "tcp"}));
    return ReadVariable(kLaunched, launched);
  };
  if (const auto exit = flags.Parse(absl::MakeSpan(arguments).subspan(named), resolve))
    return *exit;
  if (launched) {
    bench.launched = *launched;
    return ReportOutcome(kProgram, RunRank(bench));
  }
  launch.command.insert(launch.command.end(), arguments.begin(), arguments.end());
  return Keeper::Run(
      [&](Keeper& keeper) { return keeper.Report(kProgram, RunRanks(keeper, launch)); });
}

}  // namespace gradwire
