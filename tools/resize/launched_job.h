#pragma once

#include <set>

#include "common/process/folder_lock.h"
#include "tools/launch/job_files.h"

namespace gradwire {

// A job of `gradwire launch`, as `gradwire resize` deals with it through the run folder.
class LaunchedJob {
 public:
  explicit LaunchedJob(const std::string& folder) : folder_(folder), files_(folder) {}

  // Gives a launcher that has only just been started a few seconds to write its files.
  void AwaitStart() const;
  // Refuses while another resize of this job is under way.
  absl::Status Claim();
  // Returns once the launcher has started the processes that the size needs.
  absl::Status Ask(const SizeRequest& size, absl::Duration timeout);
  // An error once the job has ended, or one of those processes has for good.
  absl::Status CheckProcesses();

  const JobFiles& files() const { return files_; }

 private:
  const std::string folder_;
  const JobFiles files_;
  std::optional<FolderLock> lock_;
  // The names of the processes that Ask has had started, and when all were last running.
  std::set<std::string> started_;
  absl::Time all_running_at_;
};

}  // namespace gradwire
