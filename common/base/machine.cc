#include "common/base/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "common/base/cgroup.h"

namespace gradwire {

int UsableCores() {
  cpu_set_t mask;
  const int64_t cores =
      sched_getaffinity(0, sizeof mask, &mask) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&mask);
  return std::max<int64_t>(std::min(cores, ReadCgroupLimits().cores), 1);
}

uint64_t UsableMemoryBytes() {
  static const uint64_t machine = std::min<int64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE),
                                                    ReadCgroupLimits().memory_bytes);
  uint64_t bytes = machine;
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0)
      bytes = std::min<uint64_t>(bytes, limit.rlim_cur);
  }
  return bytes;
}

uint64_t RandomId() {
  std::random_device entropy;
  return (uint64_t{entropy()} << 32 | entropy()) | 1;
}

}  // namespace gradwire
