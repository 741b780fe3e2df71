// The subcommands of `gradwire`. Each takes the arguments after its name, and returns the exit
// status.

#pragma once

#include <string>
#include <vector>

namespace gradwire {

int BenchCommand(const std::vector<std::string>& arguments);
int CompareCommand(const std::vector<std::string>& arguments);
int EvalCommand(const std::vector<std::string>& arguments);
int ExportCommand(const std::vector<std::string>& arguments);
int LaunchCommand(const std::vector<std::string>& arguments);
int ManifestCommand(const std::vector<std::string>& arguments);
int PlanCommand(const std::vector<std::string>& arguments);
int PredictCommand(const std::vector<std::string>& arguments);
int ResizeCommand(const std::vector<std::string>& arguments);
int RunCommand(const std::vector<std::string>& arguments);
int ServeCommand(const std::vector<std::string>& arguments);
int StatusCommand(const std::vector<std::string>& arguments);

}  // namespace gradwire
