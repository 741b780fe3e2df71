#include "tools/launch/last_checkpoint.h"

#include <unistd.h>

#include <filesystem>

#include "common/base/clock.h"
#include "common/checkpoint/folder.h"
#include "common/process/stop_signals.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

fs::file_time_type LastWrite(const std::string& checkpoint_dir) {
  fs::file_time_type last = fs::file_time_type::min();
  std::error_code error, ignored;
  for (fs::recursive_directory_iterator entry(checkpoint_dir, error), end; !error && entry != end;
       entry.increment(error)) {
    // Only drafts count, since the user may keep logs there too.
    if (entry->path().extension() == ".part")
      last = std::max(last, entry->last_write_time(ignored));
  }
  return last;
}

// Signals each trainer that is not in `asked`, and returns whether any is left. Its children are
// spared, since it needs them until the step's end. If it is a shell that dies of the signal, they
// become the keeper's, and are signalled in their turn.
bool AskTrainers(const StoppingJob& job, std::set<pid_t>& asked) {
  bool any = false;
  for (const pid_t child : Keeper::Children()) {
    if (!job.trainers.contains(getpgid(child))) continue;
    any = true;
    if (asked.insert(child).second) AskToStop(child);
  }
  return any;
}

}  // namespace

void AwaitLastCheckpoint(Keeper& keeper, const StoppingJob& job) {
  keeper.Write(STDERR_FILENO, "waiting for a checkpoint; a second signal stops at once\n");
  const double timeout = absl::ToDoubleSeconds(job.timeout);
  double deadline = MonotonicSeconds() + timeout;
  fs::file_time_type written = LastWrite(job.checkpoint_dir);
  for (std::set<pid_t> asked; AskTrainers(job, asked) && !keeper.insists(); job.poll()) {
    if (MonotonicSeconds() < deadline) continue;
    const fs::file_time_type last = LastWrite(job.checkpoint_dir);
    if (std::exchange(written, last) == last) break;
    deadline = MonotonicSeconds() + timeout;
  }
  const auto names = CheckpointFolder(RealDisk(), job.checkpoint_dir).Published();
  keeper.Write(STDERR_FILENO, !names.ok()      ? absl::StrCat(names.status().message(), "\n")
                              : names->empty() ? "there is no checkpoint\n"
                                               : absl::StrCat("the last checkpoint is of step ",
                                                              names->front().step, "\n"));
}

}  // namespace gradwire
