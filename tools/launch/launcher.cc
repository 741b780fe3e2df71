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
#include "common/process/stop_signals.h"
#include "common/process/wait_notice.h"
#include "tools/launch/cluster.h"
#include "tools/launch/last_checkpoint.h"
#include "tools/launch/watchdog.h"

namespace gradwire {
namespace {

// How often the launcher looks for a new roster, and for a request of `gradwire resize`.
constexpr double kRequestSeconds = 0.1;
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

class Launcher {
 public:
  Launcher(Keeper& keeper, const LaunchOptions& options)
      : keeper_(keeper),
        options_(options),
        timeout_(options.timeout.value_or(kDefaultTimeout)),
        files_(options.folder),
        cluster_(options, files_),
        watchdog_(files_.heartbeat(), timeout_) {}
  ~Launcher() { files_.Remove(); }

  absl::Status Run() {
    absl::Status started = StartAll(options_.pservers, options_.trainers);
    while (started.ok()) {
      Supervise();
      if (const std::optional<SizeRequest> size = std::exchange(restart_at_size_, std::nullopt)) {
        started = RestartAtSize(*size);
        continue;
      }
      if (culprit_ == nullptr || !MayRestartAll()) break;
      StopAll();
      stopping_ = false;
      culprit_ = nullptr;
      for (Process& process : processes_) {
        if (process.is_member) started.Update(Start(process));
      }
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
  absl::Status StartAll(int pservers, int trainers) {
    const bool is_first = processes_.empty();
    GW_RETURN_IF_ERROR(cluster_.Begin(pservers, trainers));
    if (is_first) GW_RETURN_IF_ERROR(HoldCheckpointFolder(cluster_.endpoints()));
    processes_.clear();
    for (const Process::Role role : {Process::kPserver, Process::kTrainer}) {
      for (int id = 0; id < (role == Process::kPserver ? pservers : trainers); ++id) {
        GW_ASSIGN_OR_RETURN(processes_.emplace_back(), cluster_.NewProcess(role, id));
      }
    }
    GW_RETURN_IF_ERROR(cluster_.Review(processes_));
    for (Process& process : processes_) GW_RETURN_IF_ERROR(Start(process));
    return absl::OkStatus();
  }

  // Starts a process in place of any that has had its name.
  absl::Status StartNew(Process::Role role, uint32_t id) {
    GW_ASSIGN_OR_RETURN(Process fresh, cluster_.NewProcess(role, id));
    Process* const old = Find(role, id);
    return Start(old ? *old = std::move(fresh) : processes_.emplace_back(std::move(fresh)));
  }

  Process* Find(Process::Role role, uint32_t id) {
    const auto found = std::ranges::find_if(
        processes_, [&](const Process& p) { return p.role == role && p.id == id; });
    return found == processes_.end() ? nullptr : &*found;
  }

  // Starts processes with the lowest free ids, until `count` are members or wait to become such.
  absl::Status Grow(Process::Role role, int count) {
    if (count == 0) return absl::OkStatus();
    count -= std::ranges::count_if(processes_, [role](const Process& process) {
      return process.role == role && process.running() &&
             (process.is_member || !process.was_member);
    });
    const bool trains = role == Process::kTrainer;
    if (trains) count -= std::ssize(cluster_.guests());
    for (uint32_t id = 0; count > 0; ++id) {
      if (trains && cluster_.guests().contains(id)) continue;
      if (const Process* old = Find(role, id); old && (old->running() || old->is_member)) continue;
      GW_RETURN_IF_ERROR(StartNew(role, id));
      --count;
    }
    // An earlier request may have left trainers that are still on their way in.
    for (const Process& process : processes_) {
      if (trains && process.role == role && process.running() && !process.was_member && count++ < 0)
        kill(process.pid, SIGTERM);
    }
    return absl::OkStatus();
  }

  // The job takes the new processes in, and sends those that are too many away, by itself.
  void TakeSizeRequest() {
    const std::optional<SizeRequest> size =
        options_.pservers > 0 ? files_.ReadSizeRequest() : std::nullopt;
    if (!size || IsEnding()) return;
    NoteFolderError(cluster_.Review(processes_));
    if (size->restarts) {
      restart_at_size_ = size;
      return;
    }
    absl::Status started = Grow(Process::kPserver, size->pservers);
    started.Update(Grow(Process::kTrainer, size->trainers));
    if (!started.ok())
      keeper_.Write(STDERR_FILENO, absl::StrCat("cannot resize: ", started.message(), "\n"));
    NoteFolderError(cluster_.Review(processes_));
    files_.RemoveSizeRequest();
  }

  absl::Status RestartAtSize(const SizeRequest& size) {
    const int pservers =
        size.pservers > 0 ? size.pservers : cluster_.roster().layout().pservers_size();
    const int trainers = size.trainers > 0 ? size.trainers : cluster_.roster().trainers_size();
    keeper_.Write(STDERR_FILENO,
                  absl::StrCat("restarting the job with ", Count(pservers, "pserver"), " and ",
                               Count(trainers, "trainer"), "\n"));
    stopping_ = true;
    AwaitCheckpoint();
    StopAll();
    stopping_ = false;
    if (keeper_.stop_signal() != 0) return absl::CancelledError();
    GW_RETURN_IF_ERROR(StartAll(pservers, trainers));
    files_.RemoveSizeRequest();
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

  absl::Status Start(Process& process) {
    // Until it runs, it counts as having ended.
    process.wait_status = 0;
    if (!process.log.valid()) {
      process.log_path = PathOf(process.name(), ".log");
      GW_ASSIGN_OR_RETURN(process.log, CreateFile(process.log_path, /*append=*/true));
    }
    process.environment[kEchoFileVariable] = process.echo_file = PathOf(process.name(), ".echo");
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
        WriteFileAtomically(PathOf(process.name(), ".pid"), {absl::StrCat(child.pid, "\n")}));
    return absl::OkStatus();
  }

  // A full disk under the logs must not stop the job, whose output is still shown.
  void NoteFolderError(const absl::Status& status) {
    if (status.ok() || std::exchange(folder_has_failed_, true)) return;
    keeper_.Write(STDERR_FILENO, absl::StrCat(status.message(), "; the job goes on, but the files ",
                                              "in its run folder are incomplete\n"));
  }

  // Whether one of the job's processes has exited in good order, so that the job is at its end.
  bool IsEnding() const {
    return std::ranges::any_of(processes_,
                               [](const Process& p) { return p.is_member && p.wait_status == 0; });
  }

  // The others wait for one that has been killed, and a script that follows it costs no restart.
  bool RestartAlone(Process& process) {
    const int status = process.wait_status.value_or(0);
    const bool follows = process.role == Process::kTrainer && ExitedWith(status, kExitRestart);
    if (options_.pservers == 0 || IsEnding() || keeper_.stop_signal() != 0) return false;
    if (process.role == Process::kTrainer && access(files_.together().c_str(), F_OK) == 0)
      return false;
    if (follows ? options_.max_restarts == 0 ||
                      followers_++ >= 4 * cluster_.roster().trainers_size() * (restarts_ + 1)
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

  // With `trainers_only`, it leaves out those that the job has not taken in.
  bool AnyRunning(bool trainers_only) const {
    return std::ranges::any_of(processes_, [&](const Process& process) {
      return process.running() &&
             (!trainers_only || (process.role == Process::kTrainer && process.is_member));
    });
  }

  // Its peers notice a frozen trainer, unless the job is ending or they are frozen too.
  void WatchTrainers() {
    std::vector<pid_t> running;
    // Nothing is known of a guest's process.
    bool all = cluster_.guests().empty();
    for (const Process& process : processes_) {
      if (process.role != Process::kTrainer) continue;
      if (process.running()) running.push_back(process.pid);
      all &= process.running() || !process.is_member;
    }
    watchdog_.Look(running, all);
    const bool unnoticed = IsEnding() || std::ranges::all_of(running, [&](pid_t pid) {
                             return watchdog_.FrozenFor(pid) > absl::ZeroDuration();
                           });
    std::vector<std::string> frozen;
    for (Process& process : processes_) {
      const absl::Duration time = watchdog_.FrozenFor(process.pid);
      if (process.wait_status || time == absl::ZeroDuration()) continue;
      frozen.push_back(process.name() + ", which is frozen");
      process.frozen = time > timeout_ && unnoticed;
      if (process.frozen) kill(-process.pid, SIGKILL);
    }
    if (const auto line = wait_notice_.Update(absl::Now(), ListSome(frozen)))
      keeper_.Write(STDERR_FILENO, *line + "\n");
  }

  void Supervise() {
    double reviewed = 0;
    // With guests, the job may outlast the launcher's own trainers.
    while (AnyRunning(cluster_.guests().empty()) && culprit_ == nullptr &&
           keeper_.stop_signal() == 0) {
      if (MonotonicSeconds() - reviewed > kRequestSeconds) {
        NoteFolderError(cluster_.Review(processes_));
        reviewed = MonotonicSeconds();
      }
      WatchTrainers();
      TakeSizeRequest();
      if (restart_at_size_) return;
      Poll(std::min(kRequestSeconds, absl::ToDoubleSeconds(watchdog_.interval())));
    }
    if (culprit_ == nullptr && options_.pservers_must_serve) {
      PollWhile(kFarewellSeconds, [&] { return keeper_.stop_signal() == 0; });
    }
    const auto only_echoes = [&] { return culprit_ != nullptr && culprit_->echoed; };
    PollWhile(kCauseSeconds, [&] { return only_echoes() && keeper_.stop_signal() == 0; });
    // A pserver that is told to stop fails the job, but itself exits with 0.
    for (const Process& process : processes_) {
      if (only_echoes() && process.role == Process::kPserver && process.is_member &&
          process.wait_status == 0)
        culprit_ = &process;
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
      if (process.role == Process::kTrainer) job.trainers.insert(process.pid);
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
      unlink(PathOf(process.name(), ".pid").c_str());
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
      const auto process = std::ranges::find_if(
          processes_, [pid](const Process& p) { return p.pid == pid && p.running(); });
      if (process == processes_.end()) continue;
      process->wait_status = status;
      Drain(*process);
      unlink(PathOf(process->name(), ".pid").c_str());
      // A signal to every process may reach a trainer's shell just before it reaches the launcher.
      if (WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM && !stopping_ && culprit_ == nullptr)
        keeper_.AwaitStopSignal(kSignalCopySeconds);
      if (stopping_) continue;
      NoteFolderError(cluster_.Review(processes_));
      if (status != 0) HandleFailure(*process);
    }
  }

  void HandleFailure(Process& process) {
    if (process.role == Process::kMessenger) {
      const Process* lost = Find(Process::kTrainer, process.id);
      if (culprit_ == nullptr && lost->is_member && !lost->running() && !IsEnding())
        culprit_ = lost;
      return;
    }
    const bool has_left = process.was_member && !process.is_member;
    if (has_left || (culprit_ == nullptr && RestartAlone(process))) return;
    if (const char* outlook = OutlookWithout(process)) {
      keeper_.Write(STDERR_FILENO, absl::StrCat(process.DescribeEnd(), "; ", outlook, "\n"));
    } else if (culprit_ == nullptr || (culprit_->echoed && !process.echoed)) {
      culprit_ = &process;
    }
  }

  // Says how the job goes on without a process that is not restarted, or returns null if it cannot.
  const char* OutlookWithout(const Process& process) {
    if (!process.is_member || cluster_.IsBeingAdded(process)) return "the job goes on without it";
    if (!WIFSIGNALED(process.wait_status.value_or(0))) return nullptr;
    if (options_.replicated && process.role == Process::kPserver)
      return "no restart is left, so its replicas must do";
    const bool is_told = culprit_ == nullptr && keeper_.stop_signal() == 0 &&
                         cluster_.MayLose(process) &&
                         StartNew(Process::kMessenger, process.id).ok();
    return is_told ? "no restart is left, so the job is asked to do without it" : nullptr;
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
    const bool aftermath = culprit_ != nullptr || keeper_.stop_signal() != 0 ||
                           (stopping_ && (process.role != Process::kTrainer || !process.is_member));
    if (options_.quiet || process.role == Process::kMessenger || aftermath || echo ||
        (line.transient && !isatty(destination)))
      return;
    const char* clear =
        std::exchange(bar_shown_, line.transient) && isatty(destination) ? "\033[K" : "";
    keeper_.Write(destination, absl::StrCat(clear, "[", process.name(), "] ", line.text,
                                            line.transient ? "\r" : "\n"));
  }

  Keeper& keeper_;
  const LaunchOptions& options_;
  const absl::Duration timeout_;
  JobFiles files_;
  Cluster cluster_;
  Watchdog watchdog_;
  WaitNotice wait_notice_;
  std::deque<Process> processes_;
  const Process* culprit_ = nullptr;
  std::optional<SizeRequest> restart_at_size_;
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
