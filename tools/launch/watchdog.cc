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

bool IsFrozen(pid_t trainer) {
  for (std::vector<pid_t> tree = {trainer}; !tree.empty();) {
    const pid_t pid = tree.back();
    tree.pop_back();
    const std::string thread = absl::StrCat("/proc/", pid, "/task/", pid);
    // The state follows the program's name, which is in parentheses.
    const std::string stat = ReadFile(thread + "/stat").value_or("");
    if (const size_t name_end = stat.rfind(')');
        name_end != stat.npos && stat.compare(name_end, 3, ") T") == 0) {
      return true;
    }
    const std::string children = ReadFile(thread + "/children").value_or("");
    for (const absl::string_view word : absl::StrSplit(children, ' ')) {
      if (pid_t child = 0; absl::SimpleAtoi(word, &child)) tree.push_back(child);
    }
  }
  return false;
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
  std::map<pid_t, absl::Duration> frozen;
  for (const pid_t pid : running) {
    if (IsFrozen(pid)) frozen[pid] = FrozenFor(pid) + elapsed;
  }
  frozen_ = std::move(frozen);
  if (all && frozen_.empty()) utimensat(AT_FDCWD, heartbeat_file_.c_str(), nullptr, 0);
}

absl::Duration Watchdog::FrozenFor(pid_t trainer) const {
  const auto found = frozen_.find(trainer);
  return found == frozen_.end() ? absl::ZeroDuration() : found->second;
}

}  // namespace gradwire
