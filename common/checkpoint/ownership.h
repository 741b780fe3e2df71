// A checkpoint folder belongs to one job at a time. That job's lead holds it, and so does its
// launcher, which outlives a restart.

#pragma once

#include <string>
#include <vector>

#include "common/process/folder_lock.h"

namespace gradwire {

// Checks that `folder` can be read, and returns its lock, unclaimed. Here and below, an error names
// --checkpoint_dir.
absl::StatusOr<FolderLock> OpenCheckpointFolder(const std::string& folder);

// The same, claimed for the job whose pservers are `endpoints`. With none, the job is this process.
// It also checks that a checkpoint can be written there.
absl::StatusOr<FolderLock> ClaimCheckpointFolder(const std::string& folder,
                                                 const std::vector<std::string>& endpoints);

// The same for a trainer that takes over the lead of a running job, whose claim it shares. Its own
// `endpoints` may differ from those with which the job has claimed the folder.
absl::StatusOr<FolderLock> InheritCheckpointFolder(const std::string& folder,
                                                   const std::vector<std::string>& endpoints);

}  // namespace gradwire
