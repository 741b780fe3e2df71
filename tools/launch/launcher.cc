#include "tools/launch/launcher.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <deque>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/base/clock.h"
#include "common/base/environment.h"
#include "common/base/outcome.h"
#include "common/base/report.h"
#include "common/checkpoint/ownership.h"
#include "common/plan/limits.h"
#include "common/process/launcher_heartbeat.h"
#include "common/process/stop_signals.h"
#include "common/process/wait_notice.h"
#include "common/transport/endpoint.h"
#include "tools/launch/job_files.h"
#include "tools/launch/last_checkpoint.h"
#include "tools/launch/line_splitter.h"
#include "tools/launch/watchdog.h"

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
  // It makes this file, and so has `echoed`, if it stops only because of another process.
  std::string echo_file;
  bool echoed = false;
  // The launcher has killed it for being frozen.
  bool frozen = false;
  std::optional<int> wait_status;

  // "trainer-1 exited with status 3".
  std::string DescribeEnd() const {
    return absl::StrCat(name, " ",
                        frozen ? "was frozen for longer than the --timeout"
                               : DescribeExit(wait_status.value_or(0)));
  }
};

class Launcher {
 public:
  Launcher(Keeper& keeper, const LaunchOptions& options)
      : keeper_(keeper),
        options_(options),
        timeout_(options.timeout.value_or(kDefaultTimeout)),
        files_(options.folder),
        watchdog_(files_.heartbeat(), timeout_) {}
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
    std::string message = culprit_->DescribeEnd();
    if (!culprit_->tail.empty()) {
      absl::StrAppend(&message, ". Its last lines:\n    ", absl::StrJoin(culprit_->tail, "\n    "));
    }
    return StatusWith(Outcome::kChildFailed,
                      absl::StrCat(message, "\n  Its log is ", culprit_->log_path));
  }

 private:
  absl::Status StartAll() {
    std::vector<std::string> endpoints;
    for (int i = 0; i < options_.pservers; ++i) {
      GW_ASSIGN_OR_RETURN(ports_.emplace_back(), ReservePort({kLoopback, 0}));
      endpoints.push_back(Endpoint{kLoopback, ports_.back().port}.ToString());
    }
    GW_RETURN_IF_ERROR(HoldCheckpointFolder(endpoints));
    AccessOptions access = options_.access;
    GW_RETURN_IF_ERROR(ReadAccessVariables(access));
    if (!options_.alone) GW_RETURN_IF_ERROR(files_.Write(endpoints, access));
    Environment common = AccessVariables(access);
    common[kHeartbeatFileVariable] = files_.heartbeat();
    const JobPosition job{
        .endpoints = endpoints, .trainers = options_.trainers, .timeout = options_.timeout};
    Environment for_pservers = common;
    for_pservers.merge(Environment(options_.environment));
    for (int i = 0; i < options_.pservers; ++i) {
      std::vector<std::string> command =
          PserverArguments(job, endpoints[i], options_.checkpoint_dir);
      command.insert(command.begin(), SiblingProgram("gradwire-pserver"));
      GW_RETURN_IF_ERROR(Start(processes_.emplace_back(
          Process{absl::StrCat("pserver-", i), false, command, for_pservers})));
    }
    GW_ASSIGN_OR_RETURN(Environment environment, TrainerEnvironment(job));
    environment.merge(common);
    for (int i = 0; i < options_.trainers; ++i) {
      if (!options_.alone) environment[env::kRank] = environment[env::kLocalRank] = absl::StrCat(i);
      GW_RETURN_IF_ERROR(Start(processes_.emplace_back(
          Process{absl::StrCat("trainer-", i), true, options_.command, environment})));
    }
    return absl::OkStatus();
  }

  absl::Status HoldCheckpointFolder(const std::vector<std::string>& endpoints) {
    if (options_.checkpoint_dir.empty()) return absl::OkStatus();
    // With no pservers the job is one trainer, which claims the folder in its own name.
    GW_ASSIGN_OR_RETURN(FolderLock lock,
                        endpoints.empty()
                            ? OpenCheckpointFolder(options_.checkpoint_dir)
                            : ClaimCheckpointFolder(options_.checkpoint_dir, endpoints));
    keeper_.Hold(std::move(lock));
    return absl::OkStatus();
  }

  absl::StatusOr<Environment> TrainerEnvironment(const JobPosition& job) const {
    Environment environment = TrainerVariables(options_.alone ? JobPosition() : job);
    environment.merge(Environment(options_.environment));
    if (options_.alone) return environment;
    if (options_.pservers > 0) environment[kTogetherFileVariable] = files_.together();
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
      GW_ASSIGN_OR_RETURN(process.log, CreateFile(process.log_path, /*append=*/true));
    }
    process.environment[kEchoFileVariable] = process.echo_file = PathOf(process.name, ".echo");
    unlink(process.echo_file.c_str());
    GW_ASSIGN_OR_RETURN(Child child, Spawn(process.command, process.environment));
    process.pid = child.pid;
    process.wait_status.reset();
    process.echoed = process.frozen = false;
    process.tail.clear();
    process.outputs.clear();
    process.outputs.push_back({std::move(child.out), STDOUT_FILENO});
    process.outputs.push_back({std::move(child.err), STDERR_FILENO});
    NoteFolderError(
        WriteFileAtomically(PathOf(process.name, ".pid"), {absl::StrCat(child.pid, "\n")}));
    return absl::OkStatus();
  }

  // A full disk under the logs must not stop the job, whose output is still shown.
  void NoteFolderError(const absl::Status& status) {
    if (status.ok() || std::exchange(folder_has_failed_, true)) return;
    keeper_.Write(STDERR_FILENO, absl::StrCat(status.message(), "; the job goes on, but the files ",
                                              "in its run folder are incomplete\n"));
  }

  // Whether a process has exited in good order, so that the job is at its end.
  bool IsEnding() const {
    return std::ranges::any_of(processes_, [](const Process& p) { return p.wait_status == 0; });
  }

  // The others wait for one that has been killed, and a script that follows it costs no restart.
  bool RestartAlone(Process& process) {
    const int status = process.wait_status.value_or(0);
    const bool follows = process.is_trainer && ExitedWith(status, kExitRestart);
    if (options_.pservers == 0 || IsEnding() || keeper_.stop_signal() != 0) return false;
    if (process.is_trainer && access(files_.together().c_str(), F_OK) == 0) return false;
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
    const double kill = std::exchange(last_kill_, -kAftermathSeconds);
    const bool follows = kill >= 0 && ExitedWith(culprit_->wait_status.value_or(0), kExitRestart);
    const bool aftermath = follows || MonotonicSeconds() - kill < kAftermathSeconds;
    if (keeper_.stop_signal() != 0 || ExitedWith(culprit_->wait_status.value_or(0), kExitUsage) ||
        (!aftermath && restarts_ == options_.max_restarts)) {
      return false;
    }
    Announce(*culprit_, "the job", restarts_ += !aftermath);
    return true;
  }

  void Announce(const Process& process, const char* what, int restart) {
    keeper_.Write(STDERR_FILENO, absl::StrCat(process.DescribeEnd(), "; restarting ", what, " (",
                                              restart, " of ", options_.max_restarts, ")\n"));
  }

  std::string PathOf(const std::string& name, const char* extension) const {
    return absl::StrCat(options_.folder, "/", name, extension);
  }

  bool AnyRunning(bool trainers_only) const {
    return std::any_of(processes_.begin(), processes_.end(), [&](const Process& process) {
      return !process.wait_status && (process.is_trainer || !trainers_only);
    });
  }

  // Its peers notice a frozen trainer, unless the job is ending or they are frozen too.
  void WatchTrainers() {
    std::vector<pid_t> running;
    for (const Process& process : processes_) {
      if (process.is_trainer && !process.wait_status) running.push_back(process.pid);
    }
    watchdog_.Look(running, std::ssize(running) == options_.trainers);
    const bool unnoticed = IsEnding() || std::ranges::all_of(running, [&](pid_t pid) {
                             return watchdog_.FrozenFor(pid) > absl::ZeroDuration();
                           });
    std::vector<std::string> frozen;
    for (Process& process : processes_) {
      const absl::Duration time = watchdog_.FrozenFor(process.pid);
      if (process.wait_status || time == absl::ZeroDuration()) continue;
      frozen.push_back(process.name + ", which is frozen");
      process.frozen = time > timeout_ && unnoticed;
      if (process.frozen) kill(-process.pid, SIGKILL);
    }
    if (const auto line = wait_notice_.Update(absl::Now(), ListSome(frozen)))
      keeper_.Write(STDERR_FILENO, *line + "\n");
  }

  void Supervise() {
    while (AnyRunning(true) && culprit_ == nullptr && keeper_.stop_signal() == 0) {
      WatchTrainers();
      Poll(absl::ToDoubleSeconds(watchdog_.interval()));
    }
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

  void AwaitCheckpoint() {
    StoppingJob job{{}, options_.checkpoint_dir, timeout_, [this] { Poll(0.05); }};
    for (const Process& process : processes_) {
      if (process.is_trainer) job.trainers.insert(process.pid);
    }
    AwaitLastCheckpoint(keeper_, job);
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
      // A signal to every process may reach a trainer's shell just before it reaches the launcher.
      if (WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM && !stopping_ && culprit_ == nullptr)
        keeper_.AwaitStopSignal(kSignalCopySeconds);
      if (status == 0 || stopping_ || (culprit_ == nullptr && RestartAlone(*process))) continue;
      if (options_.replicated && !process->is_trainer && WIFSIGNALED(status)) {
        keeper_.Write(STDERR_FILENO,
                      absl::StrCat(process->DescribeEnd(),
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
    process.echoed |= destination == STDERR_FILENO && unlink(process.echo_file.c_str()) == 0;
    const bool echo = destination == STDERR_FILENO && process.echoed;
    if (!line.transient) {
      NoteFolderError(WriteAll(process.log.get(), line.text + "\n", process.log_path));
      process.tail.push_back(line.text);
      if (process.tail.size() > kTailLines) process.tail.pop_front();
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
  const absl::Duration timeout_;
  JobFiles files_;
  Watchdog watchdog_;
  WaitNotice wait_notice_;
  // Held to the end, so that no other program is given a pserver's port.
  std::vector<PortReservation> ports_;
  std::deque<Process> processes_;
  const Process* culprit_ = nullptr;
  int restarts_ = 0;
  int followers_ = 0;
  double last_kill_ = -kAftermathSeconds;
  bool stopping_ = false;
  bool bar_shown_ = false;
  bool folder_has_failed_ = false;
};

}  // namespace

absl::Status Launch(Keeper& keeper, const LaunchOptions& options) {
  return Launcher(keeper, options).Run();
}

}  // namespace gradwire
