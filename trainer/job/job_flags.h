#pragma once

#include <vector>

#include "common/base/flags.h"
#include "common/plan/settings.h"
#include "common/plan/transpiler.h"
#include "trainer/job/job_options.h"

namespace gradwire {

inline constexpr char kJobSection[] = "Job flags";
inline constexpr int64_t kDefaultStaleness = 1;

// Those that also matter to a model that is only run.
void AddInferenceFlags(FlagSet& flags, JobOptions& options);
// Adds all of them under kJobSection.
void AddJobFlags(FlagSet& flags, JobOptions& options);

// What a command line must name, because the program has none of its own.
struct JobNeeds {
  bool model = true;
  bool data = true;
};

// It reads no file, and an error names the flag.
absl::Status ValidateJobOptions(const JobOptions& options, JobNeeds needs);

// OMP_NUM_THREADS, or else the cores divided among this many processes. For `main` to call.
int DefaultThreads(int processes);

// These take valid options.
TranspileOptions TranspileOptionsOf(const JobOptions& options, int pservers);
// The flags on which all trainers must agree, apart from those that the workload settles.
std::vector<v1::Setting> SettingsOf(const JobOptions& options);

// The shortest text that reads back as the same float.
std::string FormatFloat(float value);

}  // namespace gradwire
