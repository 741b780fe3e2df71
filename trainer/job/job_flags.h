#pragma once

#include <vector>

#include "common/base/flags.h"
#include "common/plan/transpiler.h"
#include "proto/pserver.pb.h"
#include "trainer/job/job_options.h"

namespace gradwire {

inline constexpr char kJobSection[] = "Job flags";

// Adds them under kJobSection.
void AddJobFlags(FlagSet& flags, JobOptions& options);

// What a command line must name, because the program has none of its own.
struct JobNeeds {
  bool model = true;
  bool data = true;
};

// It reads no file, and an error names the flag.
absl::Status ValidateJobOptions(const JobOptions& options, JobNeeds needs);

// These take valid options.
TranspileOptions TranspileOptionsOf(const JobOptions& options, int pservers);
// The flags on which all trainers must agree, apart from the model, the data and the length.
std::vector<v1::Setting> SettingsOf(const JobOptions& options);

v1::Setting MakeSetting(const std::string& name, const absl::AlphaNum& value);

// The shortest text that reads back as the same float.
std::string FormatFloat(float value);

}  // namespace gradwire
