#pragma once

#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "common/base/mutex.h"

namespace gradwire {

// Runs work on a fixed number of threads, starting it in the order given. Thread-safe.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  // Finishes all the work first.
  ~ThreadPool();

  void Schedule(std::function<void()> work);

  // Calls `work(i)` for each i in [0, count) on the pool's threads and the caller's, and waits.
  // The pool may have no threads.
  void ParallelFor(size_t count, const std::function<void(size_t)>& work);

 private:
  // Null when the pool is stopping and nothing is left.
  std::function<void()> Next();

  Mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace gradwire
