// What follows from the declarations in job_options.h: flags, variables, checks and the agreement
// between peers.

#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/base/flags.h"
#include "common/job/job_options.h"
#include "common/plan/transpiler.h"
#include "proto/checkpoint.pb.h"

namespace gradwire {
namespace option {

// The headings of the help and of the reference page, in their order.
enum Section { kModel, kData, kSteps, kOptimizer, kTables, kExchange, kRecovery, kDevice, kOutput };
inline constexpr const char* kSectionTitles[] = {
    "Model", "Data", "Steps", "Optimizer", "Tables", "Pservers", "Recovery", "Device", "Output"};

// Says where an option applies. Every option applies to a native trainer.
enum Use : unsigned {
  kTraining = 0,
  // `gradwire eval` and `gradwire predict` have the flag too.
  kInference = 1,
  // Scripts and the plain client take it too, as a keyword or through ClientOptions.
  kScripts = 2,
  // GRADWIRE_NAME sets it too, and so a launcher can pass it to any command.
  kVariable = 4,
};

// Says who must have the same value. The last three are stored in a native trainer's checkpoints,
// where a missing option counts as empty. A new option of theirs must therefore be empty by default
// and have no `if_unset`, or older checkpoints would be refused.
enum Agreement {
  kFree,
  // All trainers of a job must agree, here and at the levels below.
  kPeersOnly,
  // It decides the weights, so a job does not take the finished checkpoint of one that differs for
  // its own result (Manifest.recipe).
  kSameWeights,
  // Beyond that, a job does not resume from a checkpoint that differs (Manifest.data).
  kSameData,
  // Beyond that, it does not continue from one either (Manifest.model).
  kSameModel,
};

// Says what an option names on the disk, so that no output replaces an input or is lost with a pod.
enum Path { kNoPath, kInput, kOutputFile, kOutputFolder };

// Checks one option's value, given as text. An error begins with `--name`.
using Check = std::function<absl::Status(absl::string_view name, absl::string_view text)>;

struct Traits {
  Section section;
  // Any of `Use`, joined with `|`.
  unsigned uses = kTraining;
  Agreement agreement = kFree;
  Path path = kNoPath;
  // One of the checks in job_spec.cc, such as Between(min, max). An unset option passes.
  Check check;
  // The value that counts while an optional number is unset.
  std::optional<int64_t> if_unset;
  // Gives the text that peers and checkpoints compare, where that is not the value itself.
  std::function<std::string(const JobOptions&)> compared_as;
};

}  // namespace option

// One declaration, for code that treats all options alike.
struct OptionSpec : option::Traits {
  bool AppliesTo(option::Use use) const { return (uses & use) == use; }
  // Returns GRADWIRE_NAME, which counts only if the option applies to kVariable.
  std::string variable() const;
  // Reads a value as the flag would, and checks it. An error calls the option `subject`.
  absl::Status Set(JobOptions& options, absl::string_view value, absl::string_view subject) const;

  std::string name;
  std::string help;
  // Its type is bool, or an optional one.
  bool is_switch = false;
  // Gives the value as the flag would take it, or nothing if it is unset.
  std::function<std::string(const JobOptions&)> text;
  std::function<void(FlagSet&, JobOptions&, const std::string& help)> add_flag;
  std::function<void(JobOptions&)> reset;
};

// Returns all options, ordered by section and then as they are declared.
const std::vector<OptionSpec>& OptionSpecs();
// Returns null if no option has that name.
const OptionSpec* FindOption(absl::string_view name);

// Holds options by their names, with values as the flags would take them.
using OptionTexts = std::map<std::string, std::string>;

// Adds a flag for each option that applies to `use` and is not in the section `except`. The present
// values of `options` are the defaults.
void AddJobFlags(FlagSet& flags, JobOptions& options, option::Use use = option::kTraining,
                 std::optional<option::Section> except = std::nullopt);

// Returns the options among the flags that have been read.
OptionTexts GivenOptions(const FlagSet& flags);

// Sets each option from its variable, unless it is among `given` or in the section `except`.
// Returns those that it has set. An error names the variable.
absl::StatusOr<OptionTexts> ReadJobVariables(JobOptions& options, const OptionTexts& given = {},
                                             std::optional<option::Section> except = std::nullopt);

// Sets options that apply to scripts. An error names the option, which may also be unknown.
absl::Status SetScriptOptions(JobOptions& options, const OptionTexts& given);

// Under `gradwire compare`, resets a program's own options for recovery, since its second run would
// otherwise resume from the first.
void DropRecoveryUnderCompare(JobOptions& options);

// Runs each option's own check, and the checks across those options that scripts have too. A local
// run has 0 pservers. An error names the flag.
absl::Status CheckJobOptions(const JobOptions& options, int pservers);

// Whether each trainer's gradient is an update of its own on the pservers, if the job has any.
inline bool IsRelaxed(const JobOptions& options) {
  return options.mode == "async" || options.mode == "ssp";
}

// An error if a job has more trainers than slices.
absl::Status CheckTrainersFit(const JobOptions& options, int trainers);

// What the trainers of a job must agree on, and what its checkpoints must agree with.
struct JobAgreement {
  // Has the options that apply to `use`. `settled` replaces the values of those that only the open
  // model and data decide.
  static JobAgreement Of(const JobOptions& options, option::Use use,
                         const OptionTexts& settled = {});

  void Add(const std::string& name, const std::string& value, option::Agreement level);

  std::vector<v1::Setting> settings;
  // Only its `model`, `data` and `recipe` are set.
  v1::Manifest manifest;
};

// Takes valid options. With 0 pservers the plan is a local run's, which has one shard and is
// in mode sync with no compression.
TranspileOptions TranspileOptionsOf(const JobOptions& options, int pservers);

// Returns the shortest text that reads back as the same float.
std::string FormatFloat(float value);

}  // namespace gradwire
