// std::mutex with clang's thread-safety annotations. TSan cannot see into the system's absl::Mutex.

#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "absl/base/thread_annotations.h"

namespace gradwire {

class ABSL_LOCKABLE Mutex {
  friend class MutexLock;
  std::mutex mutex_;
};

class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : lock_(mutex.mutex_) {}
  ~MutexLock() ABSL_UNLOCK_FUNCTION() {}

  // Gives up the lock while it waits. It may wake for no reason, so call it in a loop.
  void Wait(std::condition_variable& condition) { condition.wait(lock_); }
  void WaitFor(std::condition_variable& condition, double seconds) {
    condition.wait_for(lock_, std::chrono::duration<double>(seconds));
  }

 private:
  std::unique_lock<std::mutex> lock_;
};

}  // namespace gradwire
