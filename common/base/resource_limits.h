// The limits that a scheduler, a container or a shell has put on this process.

#pragma once

#include <cstdint>
#include <string>

namespace gradwire {

// Each is the lowest limit of a control group and its ancestors, or INT64_MAX if none has one.
struct CgroupLimits {
  int64_t memory_bytes = INT64_MAX;
  // The quota of processor time in whole cores, rounded down.
  int64_t cores = INT64_MAX;
};

// Reads this process's limits, under version 1 or 2 of control groups or a mix of the two. `root`
// is put before every path, so that a test can supply /proc and the hierarchies.
CgroupLimits ReadCgroupLimits(const std::string& root = "");

// The memory that this process may use as one of `processes` that share its machine and its control
// group equally. Its own limits on address space and data (`ulimit -v` and `-d`) count as well.
uint64_t MemoryShareBytes(int processes);

}  // namespace gradwire
