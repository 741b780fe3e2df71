// No process can clean up after its own SIGKILL, so the launcher is two. The one that the user
// started only waits and passes signals on. Its child, the keeper, starts the job. Each adopts
// orphans, and when either dies the other ends every process below it.

#pragma once

#include <sys/types.h>

#include <functional>
#include <set>
#include <vector>

#include "common/base/file.h"
#include "common/process/folder_lock.h"

namespace gradwire {

class Keeper {
 public:
  // Runs `work` in a keeper, and returns its exit status: 128 plus the signal if it was told to
  // stop. Call it before any thread has started.
  static int Run(const std::function<int(Keeper&)>& work);

  // The first INT, TERM, HUP or QUIT, or 0. The death of the first process counts as a HUP.
  int stop_signal();
  // Another has come since, and not as a mere copy of the first.
  bool insists() { return stop_signal() != 0 && insists_; }
  // Waits at most this long for a stop signal.
  void AwaitStopSignal(double seconds);
  // Readable when there is a new stop signal.
  int stop_fd() const { return stops_.get(); }
  // Readable when a child has ended, until `AcknowledgeChildren`.
  int children_fd() const { return children_.get(); }
  void AcknowledgeChildren();

  // Writes to a standard stream. If its reader stalls, it gives up once told to stop.
  void Write(int fd, absl::string_view text);
  // ReportOutcome, by way of Write.
  int Report(absl::string_view program, const absl::Status& status);

  // Keeps a lock until no process of the job is left. A stop signal announces its release.
  void Hold(FolderLock lock) { locks_.push_back(std::move(lock)); }

  // The children of this process, those that it has adopted included.
  static std::set<pid_t> Children();
  // Kills and reaps every process below this one.
  void KillDescendants();

 private:
  Keeper();

  Descriptor stops_;
  Descriptor children_;
  std::vector<FolderLock> locks_;
  int stop_signal_ = 0;
  double stopped_at_ = 0;
  bool insists_ = false;
};

}  // namespace gradwire
