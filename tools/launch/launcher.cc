#include "tools/launch/launcher.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <deque>

#include "absl/strings/str_join.h"
#include "common/base/clock.h"
#include "common/base/environment.h"
#include "common/base/report.h"
#include "common/checkpoint/folder.h"
#include "common/plan/limits.h"
#include "common/rpc/endpoint.h"
#include "tools/launch/job_files.h"
#include "tools/launch/line_splitter.h"

namespace gradwire {
namespace {

constexpr char kLoopback[] = "127.0.0.1";
// Between SIGTERM and SIGKILL.
constexpr double kGraceSeconds = 3;
// How long the process that caused a failure may take to exit after one that only echoed it.
constexpr double kCauseSeconds = 5;
// How long a pserver may take to exit after the last trainer.
constexpr double kFarewellSeconds = 5;
constexpr size_t kTailLines = 10;

// How long after a kill a failure of the rest counts as part of it.
constexpr double kAftermathSeconds = 10;

bool ExitedWith(int wait_status, int status) {
  return WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == status;
}

struct Process {
  struct Output {
    Descriptor pipe;
    int destination;
    LineSplitter splitter;
  };

  std::string name;
  bool is_trainer = false;
  std::vector<std::string> command;
  Environment environment;
  pid_t pid = 0;
  std::vector<Output> outputs;
  std::string log_path;
  Descriptor log;
  std::deque<std::string> tail;
  // It has said that it stops because of another process.
  bool echoed = false;
  std::optional<int> wait_status;
};

class Launcher {
 public:
  Launcher(Keeper& keeper, const LaunchOptions& options)
      : keeper_(keeper), options_(options), files_(options.folder) {}
  ~Launcher() { files_.Remove(); }

  absl::Status Run() {
    absl::Status started = StartAll();
    while (started.ok()) {
      Supervise();
      if (culprit_ == nullptr || !MayRestartAll()) break;
      StopAll();
      stopping_ = false;
      culprit_ = nullptr;
      for (Process& process : processes_) started.Update(Start(process));
    }
    const bool pservers_remain = AnyRunning(false);
    StopAll();
    if (const int signal = keeper_.stop_signal()) {
      return absl::CancelledError("stopped by " + SignalName(signal));
    }
    GW_RETURN_IF_ERROR(started);
    if (culprit_ == nullptr && pservers_remain && options_.pservers_must_serve) {
      return Refused("the trainers ended without using the pservers; does ", options_.command[0],
                     " get and read ", env::kEndpoints, ", RANK and WORLD_SIZE?");
    }
    if (culprit_ == nullptr) return absl::OkStatus();
    std::string message =
        absl::StrCat(culprit_->name, " ", DescribeExit(culprit_->wait_status.value_or(0)));
    if (!culprit_->tail.empty()) {
      absl::StrAppend(&message, ". Its last lines:\n    ", absl::StrJoin(culprit_->tail, "\n    "));
    }
    return absl::AbortedError(absl::StrCat(message, "\n  Its log is ", culprit_->log_path));
  }

 private:
  absl::Status StartAll() {
    std::vector<std::string> endpoints;
    for (int i = 0; i < options_.pservers; ++i) {
      GW_ASSIGN_OR_RETURN(ports_.emplace_back(), ReservePort({kLoopback, 0}));
      endpoints.push_back(Endpoint{kLoopback, ports_.back().port}.ToString());
    }
    AccessOptions access = options_.access;
    GW_RETURN_IF_ERROR(ReadAccessVariables(access));
    if (!options_.alone) GW_RETURN_IF_ERROR(files_.Write(endpoints, access));
    const Membership job{
        .endpoints = endpoints, .trainers = options_.trainers, .timeout = options_.timeout};
    for (int i = 0; i < options_.pservers; ++i) {
      std::vector<std::string> command =
          PserverArguments(job, endpoints[i], options_.checkpoint_dir);
      command.insert(command.begin(), SiblingProgram("gradwire-pserver"));
      GW_RETURN_IF_ERROR(Start(processes_.emplace_back(
          Process{absl::StrCat("pserver-", i), false, command, AccessVariables(access)})));
    }
    GW_ASSIGN_OR_RETURN(Environment environment, TrainerEnvironment(job));
    environment.merge(AccessVariables(access));
    for (int i = 0; i < options_.trainers; ++i) {
      if (!options_.alone) environment[env::kRank] = environment[env::kLocalRank] = absl::StrCat(i);
      GW_RETURN_IF_ERROR(Start(processes_.emplace_back(
          Process{absl::StrCat("trainer-", i), true, options_.command, environment})));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Environment> TrainerEnvironment(const Membership& job) const {
    Environment environment = TrainerVariables(options_.alone ? Membership() : job);
    environment.merge(Environment(options_.environment));
    if (options_.alone) return environment;
    // Not held, since the program that binds it may not allow for that.
    GW_ASSIGN_OR_RETURN(const PortReservation master, ReservePort({kLoopback, 0}));
    environment[env::kMasterAddr] = kLoopback;
    environment[env::kMasterPort] = absl::StrCat(master.port);
    return environment;
  }

  absl::Status Start(Process& process) {
    // Until it runs, it counts as having ended.
    process.wait_status = 0;
    if (!process.log.valid()) {
      process.log_path = PathOf(process.name, ".log");
      GW_ASSIGN_OR_RETURN(process.log, CreateFile(process.log_path));
    }
    GW_ASSIGN_OR_RETURN(Child child, Spawn(process.command, process.environment));
    process.pid = child.pid;
    process.wait_status.reset();
    process.echoed = false;
    process.tail.clear();
    process.outputs.clear();
    process.outputs.push_back({std::move(child.out), STDOUT_FILENO});
    process.outputs.push_back({std::move(child.err), STDERR_FILENO});
    return WriteFileAtomically(PathOf(process.name, ".pid"), {absl::StrCat(child.pid, "\n")});
  }

  // The others wait for one that has been killed, and a script that follows it costs no restart.
  bool RestartAlone(Process& process) {
    const int status = process.wait_status.value_or(0);
    const bool follows = process.is_trainer && ExitedWith(status, kExitRestart);
    const bool ending = std::any_of(processes_.begin(), processes_.end(),
                                    [](const Process& p) { return p.wait_status == 0; });
    if (options_.pservers == 0 || ending || keeper_.stop_signal() != 0) return false;
    if (follows
            ? options_.max_restarts == 0 || followers_++ >= 4 * options_.trainers * (restarts_ + 1)
            : !WIFSIGNALED(status) || restarts_ == options_.max_restarts) {
      return false;
    }
    if (!follows) {
      Announce(process, "it", ++restarts_);
      last_kill_ = MonotonicSeconds();
    }
    // What it had started.
    kill(-process.pid, SIGKILL);
    if (Start(process).ok()) return true;
    process.wait_status = status;
    return false;
  }

  bool MayRestartAll() {
    // A program with collectives of its own cannot wait for one that was killed.
    const bool aftermath =
        MonotonicSeconds() - std::exchange(last_kill_, -kAftermathSeconds) < kAftermathSeconds;
    if (keeper_.stop_signal() != 0 || ExitedWith(culprit_->wait_status.value_or(0), kExitUsage) ||
        (!aftermath && restarts_ == options_.max_restarts)) {
      return false;
    }
    Announce(*culprit_, "the job", restarts_ += !aftermath);
    return true;
  }

  void Announce(const Process& process, const char* what, int restart) {
    keeper_.Write(
        STDERR_FILENO,
        absl::StrCat(process.name, " ", DescribeExit(process.wait_status.value_or(0)),
                     "; restarting ", what, " (", restart, " of ", options_.max_restarts, ")\n"));
  }

  std::string PathOf(const std::string& name, const char* extension) const {
    return absl::StrCat(options_.folder, "/", name, extension);
  }

  bool AnyRunning(bool trainers_only) const {
    return std::any_of(processes_.begin(), processes_.end(), [&](const Process& process) {
      return !process.wait_status && (process.is_trainer || !trainers_only);
    });
  }

  void Supervise() {
    while (AnyRunning(true) && culprit_ == nullptr && keeper_.stop_signal() == 0) Poll(1);
    if (culprit_ == nullptr && options_.pservers_must_serve) {
      PollWhile(kFarewellSeconds, [&] { return keeper_.stop_signal() == 0; });
    }
    const auto only_echoes = [&] { return culprit_ != nullptr && culprit_->echoed; };
    PollWhile(kCauseSeconds, [&] { return only_echoes() && keeper_.stop_signal() == 0; });
    // A pserver that is told to stop fails the job, but itself exits with 0.
    for (const Process& process : processes_) {
      if (only_echoes() && !process.is_trainer && process.wait_status == 0) culprit_ = &process;
    }
  }

  // Also stops when no process is left.
  void PollWhile(double seconds, const std::function<bool()>& condition) {
    const double deadline = MonotonicSeconds() + seconds;
    while (AnyRunning(false) && condition() && MonotonicSeconds() < deadline) Poll(0.05);
  }

  // The trainers alone are told, and not their children, which they need until the step's end.
  void AwaitCheckpoint() {
    keeper_.Write(STDERR_FILENO, "waiting for a checkpoint; a second signal stops at once\n");
    for (const Process& process : processes_) {
      if (process.is_trainer && !process.wait_status) kill(process.pid, SIGTERM);
    }
    PollWhile(absl::ToDoubleSeconds(options_.timeout.value_or(kDefaultTimeout)),
              [this] { return AnyRunning(true) && !keeper_.insists(); });
    const auto names = CheckpointFolder(RealDisk(), options_.checkpoint_dir).Published();
    keeper_.Write(STDERR_FILENO,
                  names.ok() && !names->empty()
                      ? absl::StrCat("the last checkpoint is of step ", names->front().step, "\n")
                      : "there is no checkpoint\n");
  }

  // After a job that went well, this finds only pservers that are about to exit anyway, or that no
  // trainer ever used.
  void StopAll() {
    stopping_ = true;
    if (keeper_.stop_signal() != 0 && !options_.checkpoint_dir.empty()) AwaitCheckpoint();
    for (const Process& process : processes_) {
      if (process.wait_status) continue;
      kill(-process.pid, SIGTERM);
      kill(-process.pid, SIGCONT);
    }
    PollWhile(kGraceSeconds, [] { return true; });
    keeper_.KillDescendants();
    for (Process& process : processes_) {
      Drain(process);
      unlink(PathOf(process.name, ".pid").c_str());
    }
    if (bar_shown_) keeper_.Write(STDOUT_FILENO, "\033[K");
  }

  void Poll(double seconds) {
    std::vector<pollfd> fds = {{keeper_.stop_fd(), POLLIN}, {keeper_.children_fd(), POLLIN}};
    for (const Process& process : processes_) {
      for (const Process::Output& output : process.outputs)
        fds.push_back({output.pipe.get(), POLLIN});
    }
    poll(fds.data(), fds.size(), seconds * 1000);
    keeper_.stop_signal();
    // Exits first: once the cause is known, what the others print is only an echo.
    Reap();
    for (Process& process : processes_) Drain(process);
  }

  void Reap() {
    keeper_.AcknowledgeChildren();
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto process =
          std::find_if(processes_.begin(), processes_.end(),
                       [pid](const Process& p) { return p.pid == pid && !p.wait_status; });
      if (process == processes_.end()) continue;
      process->wait_status = status;
      Drain(*process);
      unlink(PathOf(process->name, ".pid").c_str());
      if (status == 0 || stopping_ || (culprit_ == nullptr && RestartAlone(*process))) continue;
      if (options_.replicated && !process->is_trainer && WIFSIGNALED(status)) {
        keeper_.Write(STDERR_FILENO,
                      absl::StrCat(process->name, " ", DescribeExit(status),
                                   "; no restart is left, so its replicas must do\n"));
        continue;
      }
      if (culprit_ == nullptr || (culprit_->echoed && !process->echoed)) {
        culprit_ = &*process;
      }
    }
  }

  // Reads about as much as a pipe can hold, so that one chatty process cannot starve the others.
  void Drain(Process& process) {
    for (Process::Output& output : process.outputs) {
      char buffer[1 << 16];
      for (int round = 0; round < 16 && output.pipe.valid(); ++round) {
        const ssize_t count = read(output.pipe.get(), buffer, sizeof buffer);
        if (count < 0) break;
        if (count == 0) output.pipe = Descriptor();
        const auto lines = count > 0 ? output.splitter.Feed({buffer, static_cast<size_t>(count)})
                                     : output.splitter.Finish();
        for (const LineSplitter::Line& line : lines) Relay(process, output.destination, line);
      }
    }
  }

  void Relay(Process& process, int destination, const LineSplitter::Line& line) {
    const bool echo = destination == STDERR_FILENO && IsEchoLine(line.text);
    if (!line.transient) {
      // A full disk must not stop the job.
      WriteAll(process.log.get(), line.text + "\n", process.log_path).IgnoreError();
      process.tail.push_back(line.text);
      if (process.tail.size() > kTailLines) process.tail.pop_front();
      process.echoed |= echo;
    }
    const bool aftermath =
        culprit_ != nullptr || keeper_.stop_signal() != 0 || (stopping_ && !process.is_trainer);
    if (options_.quiet || aftermath || echo || (line.transient && !isatty(destination))) return;
    const char* clear =
        std::exchange(bar_shown_, line.transient) && isatty(destination) ? "\033[K" : "";
    keeper_.Write(destination, absl::StrCat(clear, "[", process.name, "] ", line.text,
                                            line.transient ? "\r" : "\n"));
  }

  Keeper& keeper_;
  const LaunchOptions& options_;
  JobFiles files_;
  // Held to the end, so that no other program is given a pserver's port.
  std::vector<PortReservation> ports_;
  std::deque<Process> processes_;
  const Process* culprit_ = nullptr;
  int restarts_ = 0;
  int followers_ = 0;
  double last_kill_ = -kAftermathSeconds;
  bool stopping_ = false;
  bool bar_shown_ = false;
};

}  // namespace

absl::Status Launch(Keeper& keeper, const LaunchOptions& options) {
  return Launcher(keeper, options).Run();
}

}  // namespace gradwire
