#include "common/process/startup.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <optional>
#include <stdexcept>

#include "common/base/file.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

constexpr char kNoMemory[] =
    "out of memory; the machine, its control group or `ulimit -v` allows no more";
constexpr char kNoThreads[] =
    "cannot start another thread; `ulimit -u` or the control group's pids.max allows no more";
constexpr char kNoThreadsOrStacks[] =
    "cannot start another thread; `ulimit -v` leaves no memory for its stack, or `ulimit -u` or "
    "the control group's pids.max allows no more";
constexpr char kNoDescriptors[] = "too many open files; `ulimit -n` allows no more descriptors";

// These are not destroyed at exit, since a handler may still run then.
char program_name[256];
std::terminate_handler earlier_terminate_handler = nullptr;
std::optional<rlimit> users_descriptor_limit;

// Takes no memory, since there may be none.
void WriteError(const char* first, const char* second = "") {
  char line[4096];
  snprintf(line, sizeof line, "%s: error: %s%s\n", program_name, first, second);
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line, strlen(line));
}

[[noreturn]] void ExitWithError(const char* first, const char* second = "") {
  // Of several threads that fail at once, the first speaks and ends them all.
  static std::atomic_flag exiting;
  while (exiting.test_and_set()) pause();
  WriteError(first, second);
  _exit(kExitFailure);
}

bool LimitsAddressSpace() {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

const char* NoThreads() { return LimitsAddressSpace() ? kNoThreadsOrStacks : kNoThreads; }

// Libraries abort, crash or fall silent when they are refused a resource, and do not say which. So
// this asks for a little of each, and describes the one that is refused. Null if none is.
const char* ReachedLimit() {
  constexpr size_t kProbeBytes = 32 << 20;
  void* memory =
      mmap(nullptr, kProbeBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return kNoMemory;
  munmap(memory, kProbeBytes);
  int ends[2];
  if (pipe(ends) != 0) return kNoDescriptors;
  for (const int end : ends) close(end);
  pthread_t thread{};
  if (pthread_create(
          &thread, nullptr, [](void*) -> void* { return nullptr; }, nullptr) != 0) {
    return NoThreads();
  }
  pthread_join(thread, nullptr);
  return nullptr;
}

void OnUncaughtException() {
  try {
    if (const std::exception_ptr exception = std::current_exception())
      std::rethrow_exception(exception);
  } catch (const std::bad_alloc&) {
    ExitWithError(kNoMemory);
  } catch (const std::system_error& error) {
    const char* limit = ReachedLimit();
    if (error.code() == std::errc::resource_unavailable_try_again)
      ExitWithError(limit != nullptr ? limit : NoThreads());
  } catch (...) {  // NOLINT(bugprone-empty-catch): the earlier handler describes it.
  }
  earlier_terminate_handler();
}

// If no cause is found, the signal comes again on return and takes its usual course.
void OnCrash(int signal, siginfo_t* info, void*) {
  std::signal(signal, SIG_DFL);
  // The crashed thread may hold a lock that the search for a cause needs.
  alarm(10);
  const bool from_this_process = info->si_code > 0 || info->si_pid == getpid();
  if (from_this_process && signal == SIGBUS) {
    if (const char* path = MappedPathAt(info->si_addr))
      ExitWithError(path, " was cut short, or could not be read, while it was in use");
  } else if (from_this_process) {
    if (const char* limit = ReachedLimit()) ExitWithError(limit);
  }
  raise(signal);
}

// A library may be the one that exits, as OpenMP does when it cannot start its threads.
void OnExit(int status, void*) {
  if (const char* limit = status == kExitFailure ? ReachedLimit() : nullptr) WriteError(limit);
}

// A handler of the user's program, or of a sanitizer, stays.
void HandleUnlessTaken(int signal, void (*handler)(int, siginfo_t*, void*)) {
  struct sigaction action {};
  if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(signal, &action, nullptr);
}

}  // namespace

void PrepareProcess(const std::string& program, Output output) {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    const bool fails_writes = fd == STDOUT_FILENO && output == Output::kResult;
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", fails_writes ? O_RDONLY : O_RDWR);
  }
  snprintf(program_name, sizeof program_name, "%s", program.c_str());
  if (std::get_terminate() != OnUncaughtException) {
    earlier_terminate_handler = std::set_terminate(OnUncaughtException);
    on_exit(OnExit, nullptr);
  }
  for (const int signal : {SIGABRT, SIGSEGV, SIGBUS}) HandleUnlessTaken(signal, OnCrash);
  HandleUnlessTaken(SIGXFSZ, [](int, siginfo_t*, void*) {});
  // Each arena of malloc takes 64 MiB of address space, and by default each thread gets its own.
  if (LimitsAddressSpace()) mallopt(M_ARENA_MAX, 1);
}

void AllowAllDescriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  users_descriptor_limit = users_descriptor_limit.value_or(limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void RestoreDescriptorLimit() {
  if (users_descriptor_limit) setrlimit(RLIMIT_NOFILE, &*users_descriptor_limit);
}

int FinishProcess(int status) {
  return status != 0 ? status : ReportOutcome(program_name, StandardOutputStatus());
}

}  // namespace gradwire
