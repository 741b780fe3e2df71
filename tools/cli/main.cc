#include "common/base/report.h"
#include "common/base/version.h"
#include "common/process/startup.h"
#include "tools/cli/commands.h"

namespace gradwire {
namespace {

constexpr char kUsage[] = R"(Usage: gradwire COMMAND [FLAGS]

  launch     Run a job's pservers and trainers on this machine
  run        Be one task of a job that srun, mpirun or Paddle's launcher starts
  manifest   Write a job's objects for Kubernetes
  status     Show how a running job is doing, or serve that to Prometheus
  resize     Change a running job's trainers and pservers
  compare    Run a job locally and distributed, and compare the losses and weights
  eval       Measure a saved model's loss and accuracy
  predict    Write a saved model's outputs
  serve      Answer requests for a model's outputs, from a file or as a job trains
  export     Write a model file from a checkpoint
  plan       Show how a model is cut into blocks, and which pserver holds each
  bench      Measure the speed of dense rounds, tables or all_reduce

`gradwire COMMAND --help` lists a command's flags.)";

int Main(const std::string& command, const std::vector<std::string>& arguments) {
  if (command == "launch") return LaunchCommand(arguments);
  if (command == "run") return RunCommand(arguments);
  if (command == "manifest") return ManifestCommand(arguments);
  if (command == "status") return StatusCommand(arguments);
  if (command == "resize") return ResizeCommand(arguments);
  if (command == "compare") return CompareCommand(arguments);
  if (command == "eval") return EvalCommand(arguments);
  if (command == "predict") return PredictCommand(arguments);
  if (command == "serve") return ServeCommand(arguments);
  if (command == "export") return ExportCommand(arguments);
  if (command == "plan") return PlanCommand(arguments);
  if (command == "bench") return BenchCommand(arguments);
  if (command == "--version") {
    Print(absl::StrCat("gradwire ", kVersion));
    return 0;
  }
  if (command == "--help" || command == "-h" || command == "help") {
    Print(kUsage);
    return 0;
  }
  if (!command.empty()) ReportOutcome("gradwire", Invalid("there is no command '", command, "'"));
  Log(kUsage);
  return kExitUsage;
}

}  // namespace
}  // namespace gradwire

int main(int argc, char** argv) {
  using gradwire::Output;
  const std::string command = argc < 2 ? "" : argv[1];
  const bool only_reports =
      command == "launch" || command == "run" || command == "export" || command == "serve";
  gradwire::PrepareProcess("gradwire " + command,
                           only_reports ? Output::kProgress : Output::kResult);
  return gradwire::FinishProcess(gradwire::Main(command, {argv + std::min(argc, 2), argv + argc}));
}
