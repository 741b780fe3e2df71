#include "common/base/cgroup.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace gradwire {
namespace {

using Path = std::filesystem::path;

// A mounted hierarchy of control groups.
struct Mount {
  // The group that appears at `point`. A container often sees only its own part of a hierarchy.
  Path top;
  Path point;
  // The controllers of version 1 are among these. They are empty for version 2.
  std::vector<std::string> options;
};

std::string Unescape(absl::string_view field) {
  return absl::StrReplaceAll(field,
                             {{"\\040", " "}, {"\\011", "\t"}, {"\\012", "\n"}, {"\\134", "\\"}});
}

std::vector<Mount> ReadMounts(const std::string& root) {
  // The usual place comes first, since a sandbox may have the files and list no mount for them.
  std::vector<Mount> mounts = {{"/", root + "/sys/fs/cgroup"}};
  std::ifstream file(root + "/proc/self/mountinfo");
  // A line is "ID PARENT DEVICE TOP POINT OPTIONS [TAGS...] - TYPE SOURCE OPTIONS".
  for (std::string line; std::getline(file, line);) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ');
    if (fields.size() < 10) continue;
    const absl::string_view type = fields[fields.size() - 3];
    if (type != "cgroup" && type != "cgroup2") continue;
    mounts.push_back({Unescape(fields[3]), root + Unescape(fields[4])});
    if (type == "cgroup") mounts.back().options = absl::StrSplit(fields.back(), ',');
  }
  return mounts;
}

// Lowers `limits` to those of the group in `folder`. Where a group has no limit, its file is absent
// or holds "max", -1 or a huge number.
void ReadGroup(const Path& folder, CgroupLimits& limits) {
  const auto lower = [](int64_t& limit, int64_t amount, int64_t unit) {
    if (amount > 0 && unit > 0) limit = std::min(limit, amount / unit);
  };
  const auto number = [&](const char* name) {
    int64_t value = 0;
    std::ifstream(folder / name) >> value;
    return value;
  };
  lower(limits.memory_bytes, number("memory.max"), 1);
  lower(limits.memory_bytes, number("memory.limit_in_bytes"), 1);
  lower(limits.cores, number("cpu.cfs_quota_us"), number("cpu.cfs_period_us"));
  if (int64_t quota = 0, period = 0; std::ifstream(folder / "cpu.max") >> quota >> period)
    lower(limits.cores, quota, period);
  // Version 1 also reports the limit of ancestors that lie above the mount.
  std::ifstream statistics(folder / "memory.stat");
  std::string name;
  for (int64_t value = 0; statistics >> name >> value;) {
    if (name == "hierarchical_memory_limit") lower(limits.memory_bytes, value, 1);
  }
}

// Lowers `limits` to those of `group` and of the ancestors that the mount shows.
void ReadGroups(const Mount& mount, const Path& group, CgroupLimits& limits) {
  const Path way = group.lexically_relative(mount.top);
  if (way.empty() || *way.begin() == "..") return;
  Path folder = mount.point;
  ReadGroup(folder, limits);
  for (const Path& name : way) ReadGroup(folder /= name, limits);
}

}  // namespace

CgroupLimits ReadCgroupLimits(const std::string& root) {
  const std::vector<Mount> mounts = ReadMounts(root);
  CgroupLimits limits;
  std::ifstream file(root + "/proc/self/cgroup");
  // A line is "ID:CONTROLLERS:GROUP", with no controllers for version 2.
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3) continue;
    const std::string controller = fields[1].substr(0, fields[1].find(','));
    for (const Mount& mount : mounts) {
      if (controller.empty() ? mount.options.empty()
                             : std::ranges::count(mount.options, controller) > 0) {
        ReadGroups(mount, fields[2], limits);
      }
    }
  }
  return limits;
}

}  // namespace gradwire
