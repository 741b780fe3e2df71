#include "trainer/job/report_paths.h"

#include <fnmatch.h>

#include <filesystem>

namespace gradwire {
namespace {

struct FileFlag {
  const char* name;
  const std::string& path;
};

// The absolute path with no links. It is empty if the flag is not given or cannot be resolved.
std::filesystem::path Resolve(const FileFlag& flag) {
  std::error_code ignored;
  const std::filesystem::path absolute = std::filesystem::absolute(flag.path, ignored);
  return absolute.empty() ? absolute : std::filesystem::weakly_canonical(absolute, ignored);
}

}  // namespace

absl::Status ValidateReportPaths(const JobOptions& o) {
  const FileFlag inputs[] = {
      {"model", o.model}, {"init_from", o.init_from}, {"data", o.data}, {"eval_data", o.eval_data}};
  std::vector<FileFlag> outputs = {{"save", o.save}};
  for (const FileFlag& report :
       {FileFlag{"metrics", o.metrics}, {"trace", o.trace}, {"profile", o.profile}}) {
    const std::filesystem::path file = Resolve(report);
    if (file.empty()) continue;
    const auto refuse = [&](const char* what, const FileFlag& other) {
      return Invalid("--", report.name, "=", report.path, " would replace ", what,
                     " of the job, --", other.name, "=", other.path);
    };
    for (const FileFlag& output : outputs) {
      if (Resolve(output) == file) return refuse("another output", output);
    }
    outputs.push_back(report);
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(file, ignored)) continue;
    for (const FileFlag& input : inputs) {
      // The data may be named by a glob.
      const std::filesystem::path pattern = Resolve(input);
      if (pattern == file || fnmatch(pattern.c_str(), file.c_str(), FNM_PATHNAME) == 0)
        return refuse("an input", input);
    }
  }
  return absl::OkStatus();
}

}  // namespace gradwire
