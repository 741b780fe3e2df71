#include "tools/launch/keeper.h"

#include <limits.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <set>

#include "absl/strings/numbers.h"
#include "common/base/clock.h"
#include "common/base/report.h"
#include "common/process/startup.h"
#include "common/process/stop_signals.h"

namespace gradwire {
namespace {

// Tells the keeper that the first process has died. Unlike HUP, nohup does not ignore it.
constexpr int kOrphaned = SIGUSR1;

sigset_t SignalSet(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  return set;
}

sigset_t StopSignals() {
  sigset_t set = SignalSet({SIGINT, SIGTERM, SIGQUIT, kOrphaned});
  struct sigaction hangup {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&set, SIGHUP);
  return set;
}

// A child's id is not reused until it is reaped, so this can hit no stranger. Each death hands
// over that process's own children.
void KillChildren(std::set<pid_t> spared) {
  for (bool found = true; found;) {
    found = false;
    for (const pid_t pid : Keeper::Children()) {
      if (spared.contains(pid)) continue;
      found = true;
      if (kill(pid, SIGKILL) == 0) {
        waitpid(pid, nullptr, 0);
      } else {
        spared.insert(pid);
      }
    }
  }
}

int AwaitKeeper(pid_t keeper, const sigset_t& signals) {
  int status = 0;
  while (waitpid(keeper, &status, WNOHANG) == 0) {
    const int signal = sigwaitinfo(&signals, nullptr);
    if (signal > 0 && signal != SIGCHLD) kill(keeper, signal);
  }
  return status;
}

}  // namespace

Keeper::Keeper() {
  const sigset_t stops = StopSignals(), children = SignalSet({SIGCHLD});
  stops_ = Descriptor(signalfd(-1, &stops, SFD_CLOEXEC | SFD_NONBLOCK));
  children_ = Descriptor(signalfd(-1, &children, SFD_CLOEXEC | SFD_NONBLOCK));
}

int Keeper::Run(const std::function<int(Keeper&)>& work) {
  sigset_t signals = StopSignals();
  sigaddset(&signals, SIGCHLD);
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  // A shell that has exec'd this program may have left children to it.
  const std::set<pid_t> strangers = Children();
  const pid_t first = getpid();
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const pid_t pid = fork();
  if (pid < 0) return ReportOutcome("gradwire", SystemError("cannot start a process"));

  if (pid == 0) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, kOrphaned);
    if (getppid() != first) _exit(kExitFailure);
    // In a group of its own, it outlives a SIGKILL to the user's whole group.
    setpgid(0, 0);
    std::signal(SIGTTOU, SIG_IGN);
    std::signal(SIGPIPE, SIG_IGN);
    AllowAllDescriptors();
    Keeper keeper;
    const int status = FinishProcess(work(keeper));
    keeper.KillDescendants();
    _exit(keeper.stop_signal() != 0 ? 128 + keeper.stop_signal() : status);
  }

  const int status = AwaitKeeper(pid, signals);
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  KillChildren(strangers);
  return ReportOutcome("gradwire", Refused("the launcher was killed by signal ", WTERMSIG(status)));
}

int Keeper::stop_signal() {
  for (signalfd_siginfo info; read(stops_.get(), &info, sizeof info) > 0;) {
    if (stop_signal_ != 0) {
      insists_ |= MonotonicSeconds() - stopped_at_ > kSignalCopySeconds;
      continue;
    }
    stop_signal_ = info.ssi_signo == kOrphaned ? SIGHUP : info.ssi_signo;
    stopped_at_ = MonotonicSeconds();
    for (const FolderLock& lock : locks_) lock.AnnounceRelease();
  }
  return stop_signal_;
}

void Keeper::AwaitStopSignal(double seconds) {
  if (pollfd stops{stop_fd(), POLLIN}; stop_signal() == 0) poll(&stops, 1, seconds * 1000);
}

void Keeper::AcknowledgeChildren() {
  for (signalfd_siginfo info; read(children_.get(), &info, sizeof info) > 0;) continue;
}

void Keeper::Write(int fd, absl::string_view text) {
  while (!text.empty()) {
    pollfd fds[] = {{fd, POLLOUT}, {stop_fd(), POLLIN}};
    const bool stopping = stop_signal() != 0;
    poll(fds, 2, stopping ? 0 : -1);
    if (fds[0].revents == 0) {
      if (stopping) return;
      continue;
    }
    const ssize_t count = write(fd, text.data(), std::min<size_t>(text.size(), PIPE_BUF));
    if (count < 0 && errno != EINTR && errno != EAGAIN) {
      if (fd == STDOUT_FILENO) NoteOutputError(errno);
      return;
    }
    text.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

int Keeper::Report(absl::string_view program, const absl::Status& status) {
  if (status.ok()) return 0;
  Write(STDERR_FILENO, ErrorLine(program, status) + "\n");
  return kExitFailure;
}

std::set<pid_t> Keeper::Children() {
  std::set<pid_t> children;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end;
       entry.increment(error)) {
    pid_t pid = 0;
    siginfo_t info;
    // Only a child can be waited for.
    if (absl::SimpleAtoi(entry->path().filename().string(), &pid) &&
        waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0) {
      children.insert(pid);
    }
  }
  return children;
}

void Keeper::KillDescendants() { KillChildren({}); }

}  // namespace gradwire
