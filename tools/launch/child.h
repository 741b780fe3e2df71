#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "common/base/file.h"
#include "common/job/programs.h"

namespace gradwire {

struct Child {
  pid_t pid = 0;
  // Its standard output and standard error; they do not block.
  Descriptor out;
  Descriptor err;
};

// Starts `command` in a process group of its own, with no input. It is killed if this process dies.
// This process must have one thread.
absl::StatusOr<Child> Spawn(const std::vector<std::string>& command,
                            const Environment& environment);

// "exited with status 3", or "was killed by SIGSEGV".
std::string DescribeExit(int wait_status);

}  // namespace gradwire
