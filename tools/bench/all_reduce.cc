#include "tools/bench/all_reduce.h"

#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "common/base/clock.h"
#include "common/base/version.h"
#include "common/tensor/host_memory.h"

namespace gradwire {
namespace {

using collective::Array;
using collective::DType;

int64_t LoopbackBytes() {
  int64_t bytes = 0;
  std::ifstream devices("/proc/net/dev");
  for (std::string word; devices >> word;) {
    if (word == "lo:" && devices >> bytes) break;
  }
  return bytes;
}

double Rounded(double value) { return std::round(value * 1e4) / 1e4; }

double Quantile(const std::vector<double>& sorted, double fraction) {
  const double position = fraction * (sorted.size() - 1);
  return std::lerp(sorted[std::floor(position)], sorted[std::ceil(position)],
                   position - std::floor(position));
}

// `figures` has a row for each rank: its peak memory in MiB, then the time at each step's edge.
std::string Report(const AllReduceBench& bench, const Array& figures, double first_step,
                   int64_t loopback_bytes) {
  const int ranks = figures.shape[0];
  std::vector<double> ms;
  double start = INFINITY, end = 0;
  nlohmann::ordered_json memory;
  for (int rank = 0; rank < ranks; ++rank) {
    const double* row = static_cast<const double*>(figures.data) + rank * figures.shape[1];
    memory[absl::StrCat("worker", rank)] = std::lround(row[0]);
    for (int i = 1; i <= bench.steps; ++i) ms.push_back(1e3 * (row[i + 1] - row[i]));
    start = std::min(start, row[1]);
    end = std::max(end, row[bench.steps + 1]);
  }
  std::sort(ms.begin(), ms.end());
  return nlohmann::ordered_json{{"peer", "gradwire"},
                                {"version", kVersion},
                                {"workload", "all_reduce"},
                                {"workers", ranks},
                                {"steps", bench.steps},
                                {"median_ms", Rounded(Quantile(ms, 0.5))},
                                {"p10_ms", Rounded(Quantile(ms, 0.1))},
                                {"p90_ms", Rounded(Quantile(ms, 0.9))},
                                {"mean_ms", Rounded(1e3 * (end - start) / bench.steps)},
                                {"first_step_s", Rounded(first_step)},
                                {"loopback_bytes_per_step", loopback_bytes / bench.steps},
                                {"loss", nullptr},
                                {"size", bench.bytes},
                                {"peak_rss_mib", memory}}
      .dump();
}

}  // namespace

absl::StatusOr<std::string> RunAllReduceBench(const AllReduceBench& bench,
                                              const collective::Group& world) {
  const int64_t count = bench.bytes / sizeof(float);
  GW_ASSIGN_OR_RETURN(const Floats values, AllocateHost(count));
  const Array array{DType::kFloat32, {count}, values.get()};
  const auto step = [&] {
    return world.AllReduce(array, collective::ReduceOp::kSum, {.output = array}).Wait().status();
  };

  std::fill_n(values.get(), count, world.rank() + 1);
  GW_RETURN_IF_ERROR(step());
  const double first_step = MonotonicSeconds() - bench.launched;
  if (std::count(values.get(), values.get() + count, world.size() * (world.size() + 1) / 2) !=
      count) {
    return absl::InternalError("the sum is wrong");
  }
  // Zeros stay finite however often they are added.
  std::fill_n(values.get(), count, 0);
  for (int i = 0; i < bench.warmup; ++i) GW_RETURN_IF_ERROR(step());

  const int64_t loopback_before = LoopbackBytes();
  GW_RETURN_IF_ERROR(world.Barrier().Wait().status());
  std::vector<double> row = {0, MonotonicSeconds()};
  for (int i = 0; i < bench.steps; ++i) {
    GW_RETURN_IF_ERROR(step());
    row.push_back(MonotonicSeconds());
  }
  GW_RETURN_IF_ERROR(world.Barrier().Wait().status());
  const int64_t loopback_bytes = LoopbackBytes() - loopback_before;

  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  row[0] = usage.ru_maxrss / 1024.0;
  GW_ASSIGN_OR_RETURN(const collective::Result all,
                      world.Gather({DType::kFloat64, {1, bench.steps + 2}, row.data()}, 0).Wait());
  return world.rank() == 0 ? Report(bench, all.array, first_step, loopback_bytes) : "";
}

}  // namespace gradwire
