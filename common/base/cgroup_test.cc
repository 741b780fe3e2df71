#include "common/base/cgroup.h"

#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "common/base/machine.h"
#include "common/base/testing.h"

namespace gradwire {
namespace {

using ::testing::FieldsAre;

// Returns the limits on a machine that has these files.
CgroupLimits LimitsWith(const std::map<std::string, std::string>& files) {
  const std::string root = TempPath("machine");
  std::filesystem::remove_all(root);
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories(std::filesystem::path(root + name).parent_path());
    std::ofstream(root + name) << text << "\n";
  }
  return ReadCgroupLimits(root);
}

TEST(CgroupLimits, AreTheLowestOfAllAncestorsInVersion2) {
  EXPECT_THAT(LimitsWith({{"/proc/self/cgroup", "0::/slurm/job:7/step_0/task_1"},
                          {"/proc/self/mountinfo",
                           "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
                           "30 22 0:26 / /my\\040groups rw shared:4 master:2 - cgroup2 none rw"},
                          {"/my groups/slurm/cpu.max", "350000 100000"},
                          {"/my groups/slurm/job:7/memory.max", "4096"},
                          {"/my groups/slurm/job:7/step_0/memory.max", "8192"},
                          {"/my groups/slurm/job:7/step_0/task_1/memory.max", "max"},
                          {"/my groups/slurm/job:7/step_0/task_1/cpu.max", "max 100000"},
                          {"/my groups/slurm/job:8/memory.max", "1024"}}),
              FieldsAre(4096, 3));
}

TEST(CgroupLimits, FollowEachControllerToItsOwnGroupInVersion1) {
  EXPECT_THAT(LimitsWith({{"/proc/self/cgroup", "4:memory:/a/b\n3:cpu,cpuacct:/c/d\n0::/"},
                          {"/proc/self/mountinfo",
                           "31 22 0:27 / /cg/memory rw - cgroup cgroup rw,memory\n"
                           "32 22 0:28 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
                           "33 22 0:29 / /cg/unified rw - cgroup2 cgroup2 rw"},
                          {"/cg/memory/a/memory.limit_in_bytes", "5000000000"},
                          {"/cg/memory/a/b/memory.limit_in_bytes", "9223372036854771712"},
                          {"/cg/memory/c/memory.limit_in_bytes", "1024"},
                          {"/cg/cpu,cpuacct/c/cpu.cfs_quota_us", "100000"},
                          {"/cg/cpu,cpuacct/c/cpu.cfs_period_us", "50000"},
                          {"/cg/cpu,cpuacct/c/d/cpu.cfs_quota_us", "-1"},
                          {"/cg/cpu,cpuacct/c/d/cpu.cfs_period_us", "100000"}}),
              FieldsAre(5'000'000'000, 2));
}

TEST(CgroupLimits, AreFoundInAContainerThatSeesOnlyItsOwnGroup) {
  EXPECT_THAT(LimitsWith({{"/proc/self/cgroup", "4:memory:/pod/app"},
                          {"/proc/self/mountinfo",
                           "31 22 0:27 /pod/app /cg ro - cgroup cgroup rw,memory\n"
                           "32 22 0:27 /pod/other /other ro - cgroup cgroup rw,memory"},
                          {"/cg/memory.limit_in_bytes", "8192"},
                          {"/cg/memory.stat", "cache 1\nhierarchical_memory_limit 4096"},
                          {"/other/memory.limit_in_bytes", "1024"}}),
              FieldsAre(4096, INT64_MAX));
  EXPECT_THAT(LimitsWith({{"/proc/self/cgroup", "0::/"},
                          {"/sys/fs/cgroup/memory.max", "4096"},
                          {"/sys/fs/cgroup/cpu.max", "50000 100000"}}),
              FieldsAre(4096, 0));
}

TEST(CgroupLimits, AreAbsentWithoutReadableFiles) {
  EXPECT_THAT(LimitsWith({}), FieldsAre(INT64_MAX, INT64_MAX));
  EXPECT_THAT(LimitsWith({{"/proc/self/cgroup", "junk\n0::/"},
                          {"/proc/self/mountinfo", "- cgroup2 none rw"},
                          {"/sys/fs/cgroup/cpu.max", "100000 0"}}),
              FieldsAre(INT64_MAX, INT64_MAX));
}

TEST(UsableMemory, KeepsToTheLimitsOfTheProcess) {
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit before{};
    getrlimit(resource, &before);
    const rlimit low{UsableMemoryBytes() / 2, before.rlim_max};
    setrlimit(resource, &low);
    const uint64_t bytes = UsableMemoryBytes();
    setrlimit(resource, &before);
    EXPECT_EQ(bytes, low.rlim_cur);
  }
}

}  // namespace
}  // namespace gradwire
