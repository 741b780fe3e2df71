#include "common/job/programs.h"

#include <unistd.h>

#include <filesystem>

#include "common/transport/endpoint.h"

namespace gradwire {

std::string SiblingProgram(const std::string& name) {
  std::error_code ignored;
  const std::string beside =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() / name;
  return access(beside.c_str(), X_OK) == 0 ? beside : name;
}

std::vector<std::string> PserverArguments(const JobPosition& job,
                                          const std::string& current_endpoint,
                                          const std::string& checkpoint_dir) {
  std::vector<std::string> arguments;
  if (job.endpoints) arguments.push_back("--endpoints=" + absl::StrJoin(*job.endpoints, ","));
  if (!current_endpoint.empty()) arguments.push_back("--current_endpoint=" + current_endpoint);
  if (job.trainers) arguments.push_back(absl::StrCat("--trainers=", *job.trainers));
  if (job.timeout) arguments.push_back("--timeout=" + absl::FormatDuration(*job.timeout));
  if (!checkpoint_dir.empty()) arguments.push_back("--checkpoint_dir=" + checkpoint_dir);
  return arguments;
}

Environment TrainerVariables(const JobPosition& job) {
  Environment variables;
  for (const char* name : {env::kEndpoints, env::kRank, env::kWorldSize, env::kLocalRank,
                           env::kMasterAddr, env::kMasterPort, env::kPaddleRole,
                           env::kPaddleEndpoints, env::kPaddleTrainers, env::kPaddleTrainerId}) {
    variables[name] = std::nullopt;
  }
  if (job.endpoints && !job.endpoints->empty())
    variables[env::kEndpoints] = absl::StrJoin(*job.endpoints, ",");
  if (job.trainer_id) variables[env::kRank] = absl::StrCat(*job.trainer_id);
  if (job.trainers) variables[env::kWorldSize] = absl::StrCat(*job.trainers);
  if (job.timeout) variables[env::kTimeout] = absl::FormatDuration(*job.timeout);
  return variables;
}

absl::Status Become(const std::vector<std::string>& command, const Environment& environment) {
  for (const auto& [name, value] : environment) {
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = const_cast<char*>(command[i].c_str());
  execvp(arguments[0], arguments.data());
  return SystemError("cannot run " + command[0]);
}

absl::Status BecomePserver(JobPosition job, std::string current_endpoint, const std::string& listen,
                           const std::string& checkpoint_dir, const Environment& environment) {
  GW_RETURN_IF_ERROR(job.ReadPserver(current_endpoint));
  std::vector<std::string> arguments = PserverArguments(job, current_endpoint, checkpoint_dir);
  if (const absl::StatusOr<Endpoint> own = ParseEndpoint(current_endpoint);
      own.ok() && !listen.empty())
    arguments.push_back("--listen=" + Endpoint{listen, own->port}.ToString());
  arguments.insert(arguments.begin(), SiblingProgram("gradwire-pserver"));
  return Become(arguments, environment);
}

}  // namespace gradwire
