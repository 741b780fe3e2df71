#include "tools/bench/timing.h"

#include <algorithm>
#include <cmath>
#include <ctime>
#include <fstream>

#include "common/base/clock.h"
#include "common/base/version.h"

namespace gradwire {
namespace {

// The number after a word of a file.
int64_t NumberAfter(const std::string& word, const std::string& path) {
  int64_t number = 0;
  std::ifstream file(path);
  for (std::string read; file >> read;) {
    if (read == word && file >> number) break;
  }
  return number;
}

int64_t LoopbackBytes() { return NumberAfter("lo:", "/proc/net/dev"); }

// Returns the proportional set size of a process, or of "self", which divides shared memory among
// those that map it. Buffers are pooled, so after the steps it is at its peak.
int64_t PeakMemoryMib(const std::string& pid) {
  return NumberAfter("Pss:", "/proc/" + pid + "/smaps_rollup") / 1024;
}

// Of all their threads.
double ProcessorSeconds(const std::vector<std::string>& pids) {
  double seconds = 0;
  for (const std::string& pid : pids) {
    clockid_t clock = 0;
    timespec used{};
    if (clock_getcpuclockid(std::atoi(pid.c_str()), &clock) == 0) clock_gettime(clock, &used);
    seconds += used.tv_sec + 1e-9 * used.tv_nsec;
  }
  return seconds;
}

double Quantile(const std::vector<double>& sorted, double fraction) {
  const double position = fraction * (sorted.size() - 1);
  return std::lerp(sorted[std::floor(position)], sorted[std::ceil(position)],
                   position - std::floor(position));
}

// `all` has a row for each rank: its peak memory in MiB, then the time at each step's edge.
Figures Summarize(const std::string& workload, int steps, const collective::Array& all,
                  double first_step, int64_t loopback_bytes) {
  const int ranks = all.shape[0];
  std::vector<double> ms;
  double start = INFINITY, end = 0;
  Figures memory;
  for (int rank = 0; rank < ranks; ++rank) {
    const double* row = static_cast<const double*>(all.data) + rank * all.shape[1];
    memory[absl::StrCat("worker", rank)] = std::lround(row[0]);
    for (int i = 1; i <= steps; ++i) ms.push_back(1e3 * (row[i + 1] - row[i]));
    start = std::min(start, row[1]);
    end = std::max(end, row[steps + 1]);
  }
  std::sort(ms.begin(), ms.end());
  return {{"peer", "gradwire"},
          {"version", kVersion},
          {"workload", workload},
          {"workers", ranks},
          {"steps", steps},
          {"median_ms", Rounded(Quantile(ms, 0.5))},
          {"p10_ms", Rounded(Quantile(ms, 0.1))},
          {"p90_ms", Rounded(Quantile(ms, 0.9))},
          {"mean_ms", Rounded(1e3 * (end - start) / steps)},
          {"first_step_s", Rounded(first_step)},
          {"loopback_bytes_per_step", loopback_bytes / steps},
          {"loss", nullptr},
          {"peak_rss_mib", memory}};
}

}  // namespace

double Rounded(double value) { return std::round(value * 1e4) / 1e4; }

absl::StatusOr<Figures> TimeSteps(const std::string& workload, const Timing& timing,
                                  const collective::Group& world,
                                  const std::function<absl::Status(int)>& step) {
  int next = 0;
  GW_RETURN_IF_ERROR(step(next++));
  const double first_step = MonotonicSeconds() - timing.launched;
  for (int i = 0; i < timing.warmup; ++i) GW_RETURN_IF_ERROR(step(next++));

  const int64_t loopback_before = LoopbackBytes();
  const double processor_before = ProcessorSeconds(timing.pservers);
  GW_RETURN_IF_ERROR(world.Barrier().Wait().status());
  std::vector<double> row = {0, MonotonicSeconds()};
  for (int i = 0; i < timing.steps; ++i) {
    GW_RETURN_IF_ERROR(step(next++));
    row.push_back(MonotonicSeconds());
  }
  GW_RETURN_IF_ERROR(world.Barrier().Wait().status());
  const int64_t loopback_bytes = LoopbackBytes() - loopback_before;
  const double processor = ProcessorSeconds(timing.pservers) - processor_before;

  row[0] = PeakMemoryMib("self");
  GW_ASSIGN_OR_RETURN(
      const collective::Result all,
      world.Gather({collective::DType::kFloat64, {1, timing.steps + 2}, row.data()}, 0).Wait());
  if (world.rank() != 0) return Figures();
  Figures figures = Summarize(workload, timing.steps, all.array, first_step, loopback_bytes);
  for (size_t i = 0; i < timing.pservers.size(); ++i)
    figures["peak_rss_mib"][absl::StrCat("server", i)] = PeakMemoryMib(timing.pservers[i]);
  if (!timing.pservers.empty()) figures["server_cpu_ms"] = Rounded(1e3 * processor / timing.steps);
  return figures;
}

}  // namespace gradwire
