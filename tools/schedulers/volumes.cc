#include "tools/schedulers/volumes.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/job/job_spec.h"

namespace gradwire {
namespace {

using Path = std::filesystem::path;
using Options = std::map<std::string, std::string>;

// Returns the names of Gradwire's own outputs, and those that are usual in scripts.
std::vector<std::string> OutputOptions() {
  std::vector<std::string> names;
  for (const OptionSpec& spec : OptionSpecs()) {
    if (spec.path == option::kOutputFile || spec.path == option::kOutputFolder)
      names.push_back(spec.name);
  }
  names.insert(names.end(), {"save_dir", "save_path", "out", "out_dir", "output", "output_dir",
                             "out_path", "output_path"});
  return names;
}

// Of `sh -c SCRIPT` these are the words of the script's last command, since a later one may copy
// what an earlier one has written.
std::vector<std::string> WordsOf(const std::vector<std::string>& command) {
  if (command.size() < 3 || !command[0].ends_with("sh") || !command[1].starts_with('-') ||
      !command[1].ends_with('c')) {
    return command;
  }
  const std::string script = absl::StrReplaceAll(
      command[2], {{"\\\n", " "}, {"\n", ";"}, {"&&", ";"}, {"\"", ""}, {"'", ""}});
  const std::vector<std::string> commands = absl::StrSplit(script, ';', absl::SkipWhitespace());
  if (commands.empty()) return command;
  return absl::StrSplit(commands.back(), absl::ByAnyChar(" \t"), absl::SkipEmpty());
}

// Returns the command's `--name=value` and `--name value`, where a dash in a name counts as an
// underscore. They win over the variables that stand for Gradwire's flags.
Options OptionsOf(const LaunchOptions& launch) {
  Options options;
  for (const OptionSpec& spec : OptionSpecs()) {
    if (const auto set = launch.environment.find(spec.variable()); set != launch.environment.end())
      options[spec.name] = set->second.value_or("");
  }
  const std::vector<std::string> words = WordsOf(launch.command);
  for (size_t i = 1; i < words.size(); ++i) {
    if (!words[i].starts_with("--")) continue;
    std::pair<std::string, std::string> option =
        absl::StrSplit(absl::string_view(words[i]).substr(2), absl::MaxSplits('=', 1));
    std::replace(option.first.begin(), option.first.end(), '-', '_');
    if (!absl::StrContains(words[i], '=') && i + 1 < words.size() && !words[i + 1].starts_with('-'))
      option.second = words[++i];
    options[option.first] = option.second;
  }
  return options;
}

// A script's option may also hold a word, as in `--save best`, a bucket's URL or a variable.
bool LooksLikePath(const std::string& option, const std::string& value) {
  if (absl::StrContains(value, "://") || value.starts_with('$')) return false;
  const std::string extension = Path(value).extension();
  return option.ends_with("_dir") || option.ends_with("_path") || absl::StrContains(value, '/') ||
         (extension.size() > 1 && absl::ascii_isalpha(extension[1]));
}

bool NamesAFile(const std::string& path) {
  return !path.empty() && path != "/dev/stdout" && path != "/dev/stderr" && path != "/dev/null";
}

// Returns the mount path of the volume that keeps an output.
absl::StatusOr<std::string> KeeperOf(const Volumes& volumes, const std::string& option,
                                     const std::string& path) {
  const auto volume = FindVolume(volumes, path);
  if (volume == volumes.end()) {
    return Invalid("--", option, "=", path,
                   " lies in no volume, so it would be lost with its pod; mount a claim, as with "
                   "--volumes=/out=CLAIM, and give an absolute path within it");
  }
  if (volume->second.read_only)
    return Invalid("--", option, "=", path, " lies in the read-only volume ", volume->first);
  return volume->first;
}

}  // namespace

std::string MountPath(const std::string& path) {
  const Path normal = Path(path).lexically_normal();
  return normal.has_filename() ? normal : normal.parent_path();
}

Volumes::const_iterator FindVolume(const Volumes& volumes, const std::string& path) {
  for (Path folder = MountPath(path); folder.has_filename(); folder = folder.parent_path()) {
    if (const auto volume = volumes.find(folder); volume != volumes.end()) return volume;
  }
  return volumes.end();
}

absl::Status PlanVolumes(const LaunchOptions& launch, Volumes& volumes) {
  const bool is_script = Path(launch.command[0]).filename() != "gradwire-trainer";
  Options options = OptionsOf(launch);
  std::set<std::string> written;
  if (!launch.checkpoint_dir.empty()) {
    // The pservers write there even if the command names another folder.
    GW_ASSIGN_OR_RETURN(const std::string mount,
                        KeeperOf(volumes, "checkpoint_dir", launch.checkpoint_dir));
    written.insert(mount);
  }
  for (const std::string& option : OutputOptions()) {
    const std::string& path = options[option];
    if (!NamesAFile(path) || (is_script && !LooksLikePath(option, path))) continue;
    GW_ASSIGN_OR_RETURN(const std::string mount, KeeperOf(volumes, option, path));
    written.insert(mount);
  }
  if (is_script) return absl::OkStatus();

  // A job on synthetic data only tries out a cluster, and its model is of no use.
  if (options["save"].empty() && options["checkpoint_dir"].empty() &&
      options["data"] != "synthetic") {
    return Invalid(
        "the trained model would be lost with the pods; give --checkpoint_dir, or a --save within "
        "one of --volumes");
  }
  std::set<std::string> read_claims;
  for (const OptionSpec& spec : OptionSpecs()) {
    if (spec.path != option::kInput) continue;
    if (const auto volume = FindVolume(volumes, options[spec.name]); volume != volumes.end())
      read_claims.insert(volume->second.claim);
  }
  for (auto& [mount, volume] : volumes) {
    volume.read_only = !written.contains(mount);
    volume.holds_input = read_claims.contains(volume.claim);
  }
  return absl::OkStatus();
}

}  // namespace gradwire
