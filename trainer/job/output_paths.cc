#include "trainer/job/output_paths.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "common/job/job_spec.h"
#include "trainer/data/dataset.h"
#include "trainer/models/models.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

// The absolute path with no links. It is empty if `path` is, or cannot be resolved.
fs::path Resolve(const std::string& path) {
  std::error_code ignored;
  const fs::path absolute = fs::absolute(path, ignored);
  return absolute.empty() ? absolute : fs::weakly_canonical(absolute, ignored);
}

bool SameFile(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  return fs::equivalent(a, b, ignored);
}

// Every file that an input flag makes the job read. What cannot be listed is an error later.
std::vector<std::string> FilesOf(const FileFlag& input) {
  if (input.name == "data" || input.name == "eval_data") return Dataset::FilesOf(input.path);
  if (input.name == "model" && IsBuiltIn(input.path)) return {};
  // A pipe can be read only once.
  if (std::error_code ignored; !fs::is_regular_file(input.path, ignored)) return {};
  std::vector<std::string> files;
  if (IsOnnx(input.path)) files = ExternalFilesOf(input.path);
  if (IsShardIndex(input.path)) files = ShardsOf(input.path);
  files.push_back(input.path);
  return files;
}

bool IsInCheckpoint(const fs::path& file) {
  std::error_code ignored;
  return absl::StartsWith(file.parent_path().filename().string(), "step-") &&
         fs::exists(file.parent_path() / "manifest", ignored);
}

absl::Status WouldReplace(const FileFlag& output, absl::string_view what) {
  return Invalid("--", output.name, "=", output.path, " would replace ", what,
                 "; give it another name");
}

}  // namespace

absl::Status ValidateOutputPaths(const JobOptions& o, OtherFiles others) {
  std::vector<FileFlag>& inputs = others.inputs;
  std::vector<FileFlag> outputs;
  for (const OptionSpec& spec : OptionSpecs()) {
    if (spec.path == option::kInput) inputs.push_back({spec.name, spec.text(o)});
    if (spec.path != option::kOutputFile) continue;
    // An error blames the later of two outputs, which should be a report and not the model.
    outputs.insert(spec.name == "save" ? outputs.begin() : outputs.end(),
                   {spec.name, spec.text(o)});
  }
  outputs.insert(outputs.end(), others.outputs.begin(), others.outputs.end());

  // Only a file that exists can be an input.
  std::vector<const FileFlag*> existing;
  for (auto output = outputs.begin(); output != outputs.end(); ++output) {
    const fs::path file = Resolve(output->path);
    std::error_code ignored;
    if (file.empty() || fs::is_other(file, ignored)) continue;
    for (auto earlier = outputs.begin(); earlier != output; ++earlier) {
      if (Resolve(earlier->path) != file && !SameFile(earlier->path, file)) continue;
      return WouldReplace(*output, absl::StrCat("another output of the job, --", earlier->name, "=",
                                                earlier->path));
    }
    if (!fs::is_regular_file(file, ignored)) continue;
    if (IsInCheckpoint(file)) return WouldReplace(*output, "a file of a checkpoint");
    existing.push_back(&*output);
  }
  if (existing.empty()) return absl::OkStatus();
  for (const FileFlag& input : inputs) {
    for (const std::string& file : FilesOf(input)) {
      for (const FileFlag* output : existing) {
        if (!SameFile(file, output->path)) continue;
        return WouldReplace(*output,
                            absl::StrCat("an input of the job, --", input.name, "=", input.path));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace gradwire
