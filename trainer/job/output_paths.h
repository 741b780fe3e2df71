#pragma once

#include "common/base/status.h"
#include "common/job/job_options.h"

namespace gradwire {

struct FileFlag {
  // Without the dashes.
  std::string name;
  // Empty if the flag is not given.
  std::string path;
};

// The files that a command has beside those of its job flags.
struct OtherFiles {
  std::vector<FileFlag> inputs;
  std::vector<FileFlag> outputs;
};

// Refuses an output that would replace an input, another output, or a file of a checkpoint. It sees
// through links, globs and folders.
absl::Status ValidateOutputPaths(const JobOptions& options, OtherFiles others = {});

}  // namespace gradwire
