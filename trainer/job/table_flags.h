// The flags that set something for each table: VALUE for all, or PATTERN=VALUE, with the last
// winning.

#pragma once

#include "common/base/flags.h"
#include "proto/program.pb.h"
#include "trainer/job/job_options.h"

namespace gradwire {

void AddTableFlags(FlagSet& flags, JobOptions& options);

// Their values alone. An error names the flag.
absl::Status ValidateTableFlags(const JobOptions& options);

// Writes them into the program's tables.
absl::Status ApplyTableFlags(const JobOptions& options, v1::Program& program);

// Each one's name and text.
std::vector<std::pair<std::string, std::string>> TableFlagsOf(const JobOptions& options);

}  // namespace gradwire
