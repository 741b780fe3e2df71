#include "common/job/job_spec.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/environment.h"
#include "common/job/geo_schedule.h"
#include "common/plan/codec.h"
#include "common/plan/limits.h"
#include "common/plan/settings.h"

namespace gradwire {
namespace option {
namespace {

constexpr int64_t kMaxCount = int64_t{1} << 40;

// Checks a whole number, or each one of a list.
Check Between(int64_t min, int64_t max) {
  return [=](absl::string_view name, absl::string_view text) {
    for (const absl::string_view part : absl::StrSplit(text, ',')) {
      int64_t number = 0;
      if (!absl::SimpleAtoi(part, &number))
        return Invalid("--", name, " must be from ", min, " to ", max, ", not ", part);
      GW_RETURN_IF_ERROR(CheckRange(name, number, min, max));
    }
    return absl::OkStatus();
  };
}

Check OneOf(std::initializer_list<absl::string_view> choices) {
  return [choices = std::vector(choices)](absl::string_view name, absl::string_view text) {
    return CheckChoice(name, text, choices);
  };
}

Check ByteCount() {
  return [](absl::string_view name, absl::string_view text) {
    return ParseBytes(name, text, 1).status();
  };
}

Check PositiveDuration() {
  return [](absl::string_view name, absl::string_view text) {
    absl::Duration duration;
    if (absl::ParseDuration(text, &duration) && duration > absl::ZeroDuration())
      return absl::OkStatus();
    return Invalid("--", name, " must be above 0, not ", text);
  };
}

Check ValidCompression() {
  return [](absl::string_view, absl::string_view text) { return ParseCompression(text).status(); };
}

// Checkpoints hold these texts, so they never change.
template <typename T>
std::string TextOf(const T& value) {
  return absl::StrCat(value);
}
std::string TextOf(bool value) { return value ? "true" : "false"; }
std::string TextOf(float value) { return FormatFloat(value); }
std::string TextOf(absl::Duration value) { return absl::FormatDuration(value); }
template <typename T>
std::string TextOf(const std::optional<T>& value) {
  return value ? TextOf(*value) : "";
}
template <typename T>
std::string TextOf(const std::vector<T>& values) {
  return absl::StrJoin(values, ",");
}

template <typename T>
OptionSpec Declare(T JobOptions::*field, const char* name, const char* help, Traits traits) {
  return {
      std::move(traits),
      name,
      help,
      std::is_same_v<T, bool> || std::is_same_v<T, std::optional<bool>>,
      [=](const JobOptions& options) { return TextOf(options.*field); },
      [=](FlagSet& flags, JobOptions& options, const std::string& text) {
        flags.Add(name, &(options.*field), text);
      },
      [=](JobOptions& options) { options.*field = JobOptions().*field; },
  };
}

std::vector<OptionSpec> DeclareAll() {
  std::vector<OptionSpec> specs;
#define GW_DECLARE(type, name, value, help, ...) \
  specs.push_back(Declare(&JobOptions::name, #name, help, {__VA_ARGS__}))
  GW_JOB_OPTIONS(GW_DECLARE)
#undef GW_DECLARE
  std::vector<OptionSpec> by_section;
  for (size_t section = 0; section < std::size(kSectionTitles); ++section) {
    for (const OptionSpec& spec : specs) {
      if (spec.section == section) by_section.push_back(spec);
    }
  }
  return by_section;
}

}  // namespace
}  // namespace option

namespace {

absl::Status CheckValue(const OptionSpec& spec, const JobOptions& options) {
  if (!spec.check) return absl::OkStatus();
  const std::string text = spec.text(options);
  const bool unset = text.empty() && spec.text(JobOptions()).empty();
  return unset ? absl::OkStatus() : spec.check(spec.name, text);
}

// FlagSet adds the default of an option that has one.
std::string HelpOf(const OptionSpec& spec) {
  std::vector<std::string> sources;
  if (spec.AppliesTo(option::kVariable)) sources.push_back("$" + spec.variable());
  if (spec.if_unset) sources.push_back(absl::StrCat(*spec.if_unset));
  if (sources.empty()) return spec.help;
  return absl::StrCat(spec.help, " [", absl::StrJoin(sources, ", or "), "]");
}

absl::Status CheckMode(const JobOptions& options) {
  if (options.staleness && options.mode != "ssp")
    return Invalid("--staleness is for --mode=ssp, not ", options.mode);
  const v1::Compression compression = ParseCompression(options.compression)->kind;
  if (IsRelaxed(options) &&
      (compression == v1::COMPRESSION_INT8 || compression == v1::COMPRESSION_TOPK)) {
    return Invalid("--compression=", options.compression,
                   " needs sync or geo mode, where all trainers get the same weights; with --mode=",
                   options.mode, " use fp16 or bf16");
  }
  if (options.mode == "geo") return CheckGeoOptions(options);
  for (const char* name :
       {"local_steps", "outer_lr", "outer_momentum", "fragments", "merge_delay"}) {
    if (!FindOption(name)->text(options).empty())
      return Invalid("--", name, " is for --mode=geo, not ", options.mode);
  }
  return absl::OkStatus();
}

absl::Status CheckRecovery(const JobOptions& options, int pservers) {
  if (options.checkpoint_every && options.checkpoint_dir.empty())
    return Invalid("--checkpoint_every needs --checkpoint_dir");
  if (options.checkpoint_interval && options.checkpoint_dir.empty())
    return Invalid("--checkpoint_interval needs --checkpoint_dir");
  if (std::error_code ignored;
      std::filesystem::equivalent(options.checkpoint_dir, options.continue_from, ignored)) {
    return Invalid("--checkpoint_dir must be another folder than --continue_from");
  }
  const int copies = options.replicas.value_or(1);
  if (copies < 1 || copies > std::max(1, pservers)) {
    return Invalid("--replicas=", copies, " must be from 1 to the number of pservers, which is ",
                   pservers);
  }
  if (copies == 1 || !IsRelaxed(options)) return absl::OkStatus();
  return Invalid(
      "--replicas needs sync or geo mode, since in async and ssp the copies would apply updates in "
      "different orders");
}

}  // namespace

std::string OptionSpec::variable() const { return "GRADWIRE_" + absl::AsciiStrToUpper(name); }

absl::Status OptionSpec::Set(JobOptions& options, absl::string_view value,
                             absl::string_view subject) const {
  const std::string flag = "--" + name;
  FlagSet flags("", "");
  add_flag(flags, options, "");
  absl::Status status = flags.Read({absl::StrCat(flag, "=", value)});
  if (status.ok()) status = CheckValue(*this, options);
  return status.ok() ? status : Invalid(subject, absl::StripPrefix(status.message(), flag));
}

const std::vector<OptionSpec>& OptionSpecs() {
  static const auto* const specs = new std::vector(option::DeclareAll());
  return *specs;
}

const OptionSpec* FindOption(absl::string_view name) {
  for (const OptionSpec& spec : OptionSpecs()) {
    if (spec.name == name) return &spec;
  }
  return nullptr;
}

void AddJobFlags(FlagSet& flags, JobOptions& options, option::Use use,
                 std::optional<option::Section> except) {
  for (const OptionSpec& spec : OptionSpecs()) {
    if (!spec.AppliesTo(use) || spec.section == except) continue;
    flags.BeginSection(absl::StrCat("Job flags (", option::kSectionTitles[spec.section], ")"));
    spec.add_flag(flags, options, HelpOf(spec));
  }
}

OptionTexts GivenOptions(const FlagSet& flags) {
  OptionTexts given;
  for (const FlagSet::Given& flag : flags.given()) {
    if (FindOption(flag.name) != nullptr) given[flag.name] = flag.value;
  }
  return given;
}

absl::StatusOr<OptionTexts> ReadJobVariables(JobOptions& options, const OptionTexts& given,
                                             std::optional<option::Section> except) {
  OptionTexts read;
  for (const OptionSpec& spec : OptionSpecs()) {
    if (!spec.AppliesTo(option::kVariable) || given.contains(spec.name) || spec.section == except)
      continue;
    const std::string variable = spec.variable();
    const char* value = std::getenv(variable.c_str());
    if (value == nullptr) continue;
    GW_RETURN_IF_ERROR(spec.Set(options, value, "the environment variable " + variable));
    read[spec.name] = value;
  }
  return read;
}

absl::Status SetScriptOptions(JobOptions& options, const OptionTexts& given) {
  for (const auto& [name, value] : given) {
    const OptionSpec* spec = FindOption(name);
    if (spec == nullptr || !spec->AppliesTo(option::kScripts))
      return Invalid("a client has no option '", name, "'");
    GW_RETURN_IF_ERROR(spec->Set(options, value, name));
  }
  return absl::OkStatus();
}

void DropRecoveryUnderCompare(JobOptions& options) {
  if (std::getenv(env::kCompareDir) == nullptr) return;
  for (const OptionSpec& spec : OptionSpecs()) {
    if (spec.section == option::kRecovery) spec.reset(options);
  }
}

absl::Status CheckJobOptions(const JobOptions& options, int pservers) {
  for (const OptionSpec& spec : OptionSpecs()) GW_RETURN_IF_ERROR(CheckValue(spec, options));
  GW_RETURN_IF_ERROR(CheckMode(options));
  return CheckRecovery(options, pservers);
}

absl::Status CheckTrainersFit(const JobOptions& options, int trainers) {
  if (trainers <= options.slices.value_or(trainers)) return absl::OkStatus();
  return Invalid("--trainers=", trainers, " needs at least as many --slices, and not ",
                 options.slices.value_or(0));
}

JobAgreement JobAgreement::Of(const JobOptions& options, option::Use use,
                              const OptionTexts& settled) {
  JobAgreement agreement;
  for (const OptionSpec& spec : OptionSpecs()) {
    if (!spec.AppliesTo(use)) continue;
    std::string value = spec.compared_as ? spec.compared_as(options) : spec.text(options);
    if (value.empty() && spec.if_unset) value = absl::StrCat(*spec.if_unset);
    if (settled.contains(spec.name)) value = settled.at(spec.name);
    agreement.Add("--" + spec.name, value, spec.agreement);
  }
  return agreement;
}

void JobAgreement::Add(const std::string& name, const std::string& value, option::Agreement level) {
  const v1::Setting setting = MakeSetting(name, value);
  if (level >= option::kPeersOnly) settings.push_back(setting);
  if (level >= option::kSameWeights) *manifest.add_recipe() = setting;
  if (level == option::kSameData) *manifest.add_data() = setting;
  if (level == option::kSameModel) *manifest.add_model() = setting;
}

TranspileOptions TranspileOptionsOf(const JobOptions& options, int pservers) {
  const bool local = pservers == 0;
  return {.pservers = local ? 1 : pservers,
          .block_bytes = options.block_bytes,
          .placement = options.placement == "hash"          ? Placement::kHash
                       : options.placement == "round_robin" ? Placement::kRoundRobin
                                                            : Placement::kBalanced,
          .seed = options.seed,
          .relaxed = !local && IsRelaxed(options),
          .geo = !local && options.mode == "geo",
          .table_memory = uint64_t(ParseBytes("", options.table_memory, 1).value_or(0)),
          .compression =
              ParseCompression(local ? "none" : options.compression).value_or(Compression())};
}

std::string FormatFloat(float value) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, value).ptr};
}

}  // namespace gradwire
