#include "pserver/core/straggler_detector.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace gradwire::pserver {
namespace {

constexpr absl::Duration kWindow = absl::Seconds(5);
// One long step is no pattern.
constexpr uint64_t kMinSteps = 3;
// A straggler takes so many times as long as the others, and loses this share of all the time by
// it.
constexpr double kSlowness = 1.5, kMinShare = 0.2;

}  // namespace

void StragglerDetector::Record(uint32_t trainer, float busy_seconds) {
  ++totals_[trainer].steps;
  if (std::isfinite(busy_seconds) && busy_seconds > 0) totals_[trainer].seconds += busy_seconds;
}

std::vector<StragglerDetector::Warning> StragglerDetector::Review(absl::Time now) {
  if (now - judged_at_ < kWindow) return {};
  const auto steps = [this](size_t i) { return totals_[i].steps - judged_[i].steps; };
  std::vector<std::pair<double, uint32_t>> means;
  for (size_t i = 0; i < totals_.size(); ++i) {
    if (steps(i) >= kMinSteps)
      means.emplace_back((totals_[i].seconds - judged_[i].seconds) / steps(i), i);
  }
  if (means.size() < 2) return {};
  std::sort(means.begin(), means.end());
  const double usual = means[(means.size() - 1) / 2].first;
  const double window = absl::ToDoubleSeconds(now - std::exchange(judged_at_, now));
  std::vector<Warning> warnings;
  for (const auto& [mean, i] : means) {
    totals_[i].straggler =
        usual > 0 && mean > kSlowness * usual && (mean - usual) * steps(i) > kMinShare * window;
    if (totals_[i].straggler && std::has_single_bit(++verdicts_[i]))
      warnings.push_back({i, mean, usual});
    judged_[i] = totals_[i];
  }
  return warnings;
}

}  // namespace gradwire::pserver
