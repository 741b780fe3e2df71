#include "tools/launch/watchdog.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/plan/limits.h"

namespace gradwire {
namespace {

// A trainer with the processes below it.
struct Tree {
  bool any_stopped = false;
  // What the kernel has counted of each, which changes if any of them works.
  std::string counters;
};

Tree LookAt(pid_t trainer) {
  Tree tree;
  for (std::vector<pid_t> pids = {trainer}; !pids.empty();) {
    const pid_t pid = pids.back();
    pids.pop_back();
    const std::string stat = ReadFile(absl::StrCat("/proc/", pid, "/stat")).value_or("");
    tree.counters += stat;
    // The state follows the program's name, which is in parentheses.
    const size_t name_end = stat.rfind(')');
    tree.any_stopped |= name_end != stat.npos && stat.compare(name_end, 3, ") T") == 0;
    const std::string children =
        ReadFile(absl::StrCat("/proc/", pid, "/task/", pid, "/children")).value_or("");
    for (const absl::string_view word : absl::StrSplit(children, ' ')) {
      if (pid_t child = 0; absl::SimpleAtoi(word, &child)) pids.push_back(child);
    }
  }
  return tree;
}

}  // namespace

Watchdog::Watchdog(std::string heartbeat_file, absl::Duration timeout)
    : heartbeat_file_(std::move(heartbeat_file)),
      interval_(std::min(absl::Milliseconds(250), timeout / kHeartbeatsPerTimeout)) {}

void Watchdog::Look(const std::vector<pid_t>& running, bool all) {
  const double now = MonotonicSeconds();
  if (absl::Seconds(now - last_look_) < interval_ / 2) return;
  // Time in which the launcher was itself frozen does not count.
  const absl::Duration elapsed =
      std::min(absl::Seconds(now - std::exchange(last_look_, now)), 2 * interval_);
  std::map<pid_t, Stop> stops;
  for (const pid_t pid : running) {
    Tree tree = LookAt(pid);
    if (!tree.any_stopped) continue;
    const Stop& before = stops_[pid];
    stops[pid].idle =
        tree.counters == before.counters ? before.idle + elapsed : absl::ZeroDuration();
    stops[pid].counters = std::move(tree.counters);
  }
  stops_ = std::move(stops);
  const auto is_frozen = [this](pid_t pid) { return FrozenFor(pid) > absl::ZeroDuration(); };
  if (all && std::ranges::none_of(running, is_frozen))
    utimensat(AT_FDCWD, heartbeat_file_.c_str(), nullptr, 0);
}

absl::Duration Watchdog::FrozenFor(pid_t trainer) const {
  const auto found = stops_.find(trainer);
  return found == stops_.end() ? absl::ZeroDuration() : found->second.idle;
}

}  // namespace gradwire
