// The limits that a scheduler or a container has put on this process's control groups.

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

}  // namespace gradwire
