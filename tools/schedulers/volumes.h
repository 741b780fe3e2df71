// Which claims a job's pods mount under Kubernetes, and whether its results outlive the pods.

#pragma once

#include <map>
#include <string>

#include "tools/launch/launcher.h"

namespace gradwire {

struct Volume {
  std::string claim;
  bool read_only = false;
  // The job is known to read the user's own files from it.
  bool holds_input = false;
};

// The key is the absolute path at which a volume is mounted, as MountPath writes it.
using Volumes = std::map<std::string, Volume>;

// Returns `path` without ".", ".." and repeated or final slashes.
std::string MountPath(const std::string& path);

// Returns the innermost volume that holds `path`, going by names alone, or else the end.
Volumes::const_iterator FindVolume(const Volumes& volumes, const std::string& path);

// Refuses a job whose model or other output is known to be lost with its pod. It also marks the
// volumes that hold inputs, and makes read-only those that the job is known not to write. All paths
// of gradwire-trainer are known. Of another command, only those of some usual options are.
absl::Status PlanVolumes(const LaunchOptions& launch, Volumes& volumes);

}  // namespace gradwire
