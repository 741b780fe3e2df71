#include "tools/resize/launched_job.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/base/machine.h"

namespace gradwire {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(10);
// A launcher or a process that has not appeared after this long is not being started.
constexpr absl::Duration kLongestStart = absl::Seconds(5);

}  // namespace

void LaunchedJob::AwaitStart() const {
  const absl::Time deadline = absl::Now() + kLongestStart;
  while (!files_.HasEndpoints() && absl::Now() < deadline) absl::SleepFor(kPollInterval);
}

absl::Status LaunchedJob::Claim() {
  GW_ASSIGN_OR_RETURN(FolderLock lock, FolderLock::Open(folder_, ".resize.lock"));
  if (!lock.Claim(RandomId()).ok()) return Refused("another resize of this job is under way");
  lock_ = std::move(lock);
  return absl::OkStatus();
}

absl::Status LaunchedJob::Ask(const SizeRequest& size, absl::Duration timeout) {
  const std::set<std::string> before = files_.RunningProcesses();
  GW_RETURN_IF_ERROR(files_.AskForSize(size));
  for (const absl::Time start = absl::Now(); files_.HasSizeRequest();
       absl::SleepFor(kPollInterval)) {
    const absl::Status status = absl::Now() - start < timeout
                                    ? CheckProcesses()
                                    : TimedOut("the launcher of ", folder_, " does not answer");
    if (status.ok()) continue;
    files_.RemoveSizeRequest();
    return status;
  }
  started_ = files_.RunningProcesses();
  std::erase_if(started_, [&](const std::string& name) { return before.contains(name); });
  all_running_at_ = absl::Now();
  return absl::OkStatus();
}

absl::Status LaunchedJob::CheckProcesses() {
  if (!files_.HasEndpoints()) return Refused("the job has ended");
  const std::set<std::string> running = files_.RunningProcesses();
  const auto gone = std::ranges::find_if(
      started_, [&](const std::string& name) { return !running.contains(name); });
  if (gone == started_.end()) all_running_at_ = absl::Now();
  if (gone == started_.end() || absl::Now() - all_running_at_ < kLongestStart)
    return absl::OkStatus();
  return Refused(*gone, " has ended; the launcher's output says why");
}

}  // namespace gradwire
