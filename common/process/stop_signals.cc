#include "common/process/stop_signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <thread>

#include "absl/strings/str_cat.h"
#include "common/base/clock.h"

namespace gradwire {
namespace {

constexpr int kSignals[] = {SIGTERM, SIGINT, SIGHUP};

std::atomic<int> noted_signal = 0;
// When the first signal came that was not from AskToStop, or 0.
std::atomic<double> signalled_at = 0;
std::atomic<bool> whole_job_is_meant = false;
std::atomic<pid_t> obeyed_sender = 0;

void End(int signal, siginfo_t*, void*) {
  std::signal(signal, SIG_DFL);
  raise(signal);
  if (getpid() == 1) _exit(128 + signal);
}

void NoteOrEnd(int signal, siginfo_t* info, void* context) {
  if (signal != SIGTERM || info->si_code == SI_QUEUE) whole_job_is_meant = true;
  noted_signal = signal;
  if (info->si_code == SI_QUEUE) return;
  const double now = MonotonicSeconds();
  double first = 0;
  if (!signalled_at.compare_exchange_strong(first, now) && now - first > kSignalCopySeconds)
    End(signal, info, context);
}

void EndIfObeyed(int, siginfo_t* info, void*) {
  if (info->si_pid == obeyed_sender) _exit(0);
}

// Only the signals that have their default action are taken, unless `always`. SIGHUP never is
// otherwise.
void Handle(void (*handler)(int, siginfo_t*, void*), bool always) {
  for (const int signal : kSignals) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_DFL && (!always || signal == SIGHUP)) continue;
    action.sa_sigaction = handler;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

}  // namespace

// Some of oneDNN's kernels use a small buffer on the heap as their stack, which a handler would
// overrun. So the signals go to a thread that does nothing else.
void CatchStopSignals() {
  Handle(NoteOrEnd, true);
  std::thread([] {
    while (true) pause();
  }).detach();
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : kSignals) sigaddset(&set, signal);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
}

int StopSignal() { return noted_signal; }

bool IsBeingTakenAway() { return noted_signal != 0 && !whole_job_is_meant; }

void EndOnStopSignals() { Handle(End, false); }

void ObeyStopSignalsOnlyFrom(pid_t sender) {
  obeyed_sender = sender;
  Handle(EndIfObeyed, true);
}

void AskToStop(pid_t process) { sigqueue(process, SIGTERM, {}); }

std::string SignalName(int signal) {
  const char* name = sigabbrev_np(signal);
  return name ? absl::StrCat("SIG", name) : absl::StrCat("signal ", signal);
}

}  // namespace gradwire
