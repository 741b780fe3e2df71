#include "common/transport/resources.h"

#include <sys/resource.h>

#include <cerrno>
#include <system_error>
#include <vector>

#include "common/base/mutex.h"

namespace gradwire {

uint64_t DescriptorLimit() {
  rlimit limit{RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

std::string DescribeError(int error) {
  std::string text = std::generic_category().message(error);
  if (error != EMFILE) return text;
  return absl::StrCat(text, " (the limit is ", DescriptorLimit(), " descriptors; see ulimit -n)");
}

absl::StatusOr<std::thread> StartThread(std::function<void()> body) {
  try {
    return std::thread(std::move(body));
  } catch (const std::system_error& error) {
    return Exhausted("cannot start a thread: ", error.code().message(),
                     "; see the limits on threads (ulimit -u, pids.max) and on address space "
                     "(ulimit -v)");
  }
}

void KeepIfOutOfThreads(std::shared_ptr<void> object) {
  if (absl::StatusOr<std::thread> probe = StartThread([] {}); probe.ok()) return probe->join();
  static Mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<void>>;
  MutexLock lock(mutex);
  kept->push_back(std::move(object));
}

}  // namespace gradwire
