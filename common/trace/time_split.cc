#include "common/trace/time_split.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/clock.h"

namespace gradwire {

TimeSplit::Scope::Scope(TimeSplit& split, Phase phase, const char* name, uint64_t step)
    : split_(split), outer_(split.Switch(phase)), span_(split.tracer_, name, step) {}

TimeSplit::Phase TimeSplit::Switch(Phase next) {
  const double before = std::exchange(since_, MonotonicSeconds());
  seconds_[phase_] += since_ - before;
  if (local_ && (next == kCommunication || next == kWaiting)) next = kCompute;
  return std::exchange(phase_, next);
}

const char* TimeSplit::NameOfWait(Phase phase) const {
  return local_ ? "update" : phase == kWaiting ? "waiting" : "communication";
}

float TimeSplit::TakeBusySeconds() {
  const double before = std::exchange(busy_taken_, seconds_[kData] + seconds_[kCompute]);
  return last_busy_ = busy_taken_ - before;
}

void TimeSplit::EndStep(float slowest_busy_seconds) {
  ++steps_;
  if (slowest_busy_seconds > last_busy_) lead_ += slowest_busy_seconds - last_busy_;
}

std::optional<std::string> TimeSplit::Describe() const {
  if (steps_ == 0) return std::nullopt;
  const double lead = std::min(lead_, seconds_[kCommunication]);
  const double data = seconds_[kData], compute = seconds_[kCompute],
               communication = seconds_[kCommunication] - lead, waiting = seconds_[kWaiting] + lead,
               all = data + compute + communication + waiting;
  return absl::StrFormat(
      "a step took %.2f ms: data %.0f%%, compute %.0f%%, communication %.0f%%, waiting %.0f%%",
      1e3 * all / steps_, 100 * data / all, 100 * compute / all, 100 * communication / all,
      100 * waiting / all);
}

}  // namespace gradwire
