#include "tools/launch/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "common/process/startup.h"
#include "common/process/stop_signals.h"

namespace gradwire {
namespace {

struct Pipe {
  Descriptor read_end;
  Descriptor write_end;
};

absl::StatusOr<Pipe> MakePipe() {
  int fds[2];
  if (pipe2(fds, O_CLOEXEC)) return SystemError("cannot make a pipe");
  return Pipe{Descriptor(fds[0]), Descriptor(fds[1])};
}

void ResetSignals() {
  sigset_t none;
  sigemptyset(&none);
  for (const int signal : {SIGPIPE, SIGTTOU}) std::signal(signal, SIG_DFL);
  sigprocmask(SIG_SETMASK, &none, nullptr);
}

}  // namespace

absl::StatusOr<Child> Spawn(const std::vector<std::string>& command,
                            const Environment& environment) {
  GW_ASSIGN_OR_RETURN(Pipe out, MakePipe());
  GW_ASSIGN_OR_RETURN(Pipe err, MakePipe());
  // Carries errno if the program cannot be run, and just closes if it can.
  GW_ASSIGN_OR_RETURN(Pipe failure, MakePipe());
  const pid_t parent = getpid(), pid = fork();
  if (pid < 0 && errno == EAGAIN) {
    return Exhausted("cannot start ", command[0],
                     "; `ulimit -u` or the control group allows no more processes and threads");
  }
  if (pid < 0) return SystemError("cannot start " + command[0]);
  if (pid == 0) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(out.write_end.get(), STDOUT_FILENO);
    dup2(err.write_end.get(), STDERR_FILENO);
    ResetSignals();
    RestoreDescriptorLimit();
    Become(command, environment).IgnoreError();
    const int error = errno;
    _exit(write(failure.write_end.get(), &error, sizeof error) > 0 ? 127 : 126);
  }

  failure.write_end = Descriptor();
  if (int error = 0; read(failure.read_end.get(), &error, sizeof error) > 0) {
    waitpid(pid, nullptr, 0);
    errno = error;
    return SystemError("cannot run " + command[0]);
  }
  for (const Pipe* pipe : {&out, &err}) fcntl(pipe->read_end.get(), F_SETFL, O_NONBLOCK);
  return Child{pid, std::move(out.read_end), std::move(err.read_end)};
}

std::string DescribeExit(int wait_status) {
  return WIFEXITED(wait_status) ? absl::StrCat("exited with status ", WEXITSTATUS(wait_status))
                                : "was killed by " + SignalName(WTERMSIG(wait_status));
}

}  // namespace gradwire
