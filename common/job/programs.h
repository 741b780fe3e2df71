// How one of Gradwire's programs starts another.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/environment.h"
#include "common/job/roles.h"

namespace gradwire {

// A Gradwire program: the one beside this executable, or else the bare name, to be found on PATH.
std::string SiblingProgram(const std::string& name);

// gradwire-pserver's flags, for all that is set.
std::vector<std::string> PserverArguments(const JobPosition& job,
                                          const std::string& current_endpoint,
                                          const std::string& checkpoint_dir);

// What tells a trainer program of its job, which has pservers if it has endpoints. It overrides
// whatever another launcher has set.
Environment TrainerVariables(const JobPosition& job);

// Replaces this process, in which no other thread may be reading the environment. It returns only
// an error, with errno set.
absl::Status Become(const std::vector<std::string>& command, const Environment& environment);

// With no `current_endpoint`, Paddle's variables say which it is. It binds the host `listen`, if
// that is not empty.
absl::Status BecomePserver(JobPosition job, std::string current_endpoint, const std::string& listen,
                           const std::string& checkpoint_dir, const Environment& environment);

}  // namespace gradwire
