#include "tools/compare/comparison.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_split.h"
#include "common/base/environment.h"
#include "common/base/file.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

absl::Status ReadMetrics(const std::string& path, RunResult& result) {
  GW_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    if (absl::StripAsciiWhitespace(line).empty()) continue;
    try {
      const auto record = nlohmann::json::parse(line.begin(), line.end());
      if (record.at("event") == "state" && record.contains("slices"))
        result.sliced_state = record.at("hash").get<std::string>();
      if (record.at("event") != "step") continue;
      // A step that is replayed appears again, and its last line stands.
      std::optional<double>& last = result.losses[record.at("step").get<int64_t>()];
      const auto loss = record.find("loss");
      if (loss != record.end()) last = loss->is_null() ? NAN : loss->get<double>();
    } catch (const nlohmann::json::exception& error) {
      return Invalid(path, ":", number, ": ", Printable(error.what()));
    }
  }
  return absl::OkStatus();
}

double Difference(double a, double b) {
  return std::isfinite(a) && std::isfinite(b) ? std::abs(a - b) : INFINITY;
}

double LargestDifference(absl::Span<const float> a, absl::Span<const float> b) {
  double largest = 0;
  for (size_t i = 0; i < a.size(); ++i) largest = std::max(largest, Difference(a[i], b[i]));
  return largest;
}

template <typename T>
const T& Worst(const std::vector<T>& all) {
  return *std::max_element(all.begin(), all.end(),
                           [](const T& a, const T& b) { return a.difference < b.difference; });
}

template <typename Map>
absl::Status CheckSameKeys(absl::string_view noun, const Map& local, const Map& distributed) {
  for (const auto& [key, value] : local) {
    if (!distributed.contains(key)) return Refused("only the local run has ", noun, " ", key);
  }
  for (const auto& [key, value] : distributed) {
    if (!local.contains(key)) return Refused("only the distributed run has ", noun, " ", key);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<RunResult> ReadRunResult(const std::string& folder) {
  RunResult result;
  GW_RETURN_IF_ERROR(ReadMetrics(folder + "/" + env::kCompareMetricsFile, result));
  GW_ASSIGN_OR_RETURN(Safetensors model, ReadSafetensors(folder + "/" + env::kCompareModelFile));
  result.weights = std::move(model.tensors);
  result.tables = std::move(model.tables);
  return result;
}

const Comparison::Step& Comparison::worst_step() const { return Worst(steps); }
const Comparison::Weights& Comparison::worst_tensor() const { return Worst(tensors); }

absl::StatusOr<Comparison> Compare(const RunResult& local, const RunResult& distributed,
                                   double delta) {
  GW_RETURN_IF_ERROR(CheckSameKeys("step", local.losses, distributed.losses));
  GW_RETURN_IF_ERROR(CheckSameKeys("tensor", local.weights, distributed.weights));
  GW_RETURN_IF_ERROR(CheckSameKeys("table", local.tables, distributed.tables));
  if (local.losses.empty()) return Refused("the runs have no step to compare");
  if (local.weights.empty() && local.tables.empty())
    return Refused("the runs have no tensor to compare");
  const bool exact = local.sliced_state.has_value();
  Comparison comparison{.delta = exact ? 0 : delta,
                        .exact = exact,
                        .same_state = local.sliced_state == distributed.sliced_state};
  for (const auto& [step, loss] : local.losses) {
    const std::optional<double> other = distributed.losses.at(step);
    if (loss && other) comparison.steps.push_back({step, *loss, *other, Difference(*loss, *other)});
  }
  for (const auto& [name, tensor] : local.weights) {
    const Tensor& other = distributed.weights.at(name);
    if (tensor.shape != other.shape) {
      return Refused("tensor ", name, " is ", FormatShape(tensor.shape), " in the local run but ",
                     FormatShape(other.shape), " in the distributed one");
    }
    comparison.tensors.push_back(
        {name, tensor.shape, LargestDifference(tensor.values, other.values)});
  }
  for (const auto& [name, table] : local.tables) {
    const SavedTable& other = distributed.tables.at(name);
    if (table.ids != other.ids || table.width != other.width) {
      return Refused("table ", name, " has other ids or another width in the local run, with ",
                     Count(table.ids.size(), "row"), ", than in the distributed one, with ",
                     other.ids.size());
    }
    comparison.tensors.push_back({name,
                                  {int64_t(table.ids.size()), table.width},
                                  LargestDifference(table.values, other.values)});
  }
  return comparison;
}

}  // namespace gradwire
