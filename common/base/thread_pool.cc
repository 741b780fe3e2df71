#include "common/base/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <latch>
#include <memory>

namespace gradwire {

ThreadPool::ThreadPool(int threads) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this] {
      while (const std::function<void()> work = Next()) work();
    });
  }
}

ThreadPool::~ThreadPool() {
  {
    MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::Schedule(std::function<void()> work) {
  {
    MutexLock lock(mutex_);
    queue_.push_back(std::move(work));
  }
  changed_.notify_one();
}

void ThreadPool::ParallelFor(size_t count, const std::function<void(size_t)>& work) {
  if (count == 0) return;
  std::atomic<size_t> next = 0;
  const auto drain = [&] {
    for (size_t i = next++; i < count; i = next++) work(i);
  };
  const size_t helpers = std::min(threads_.size(), count - 1);
  // Shared, because a helper may still be inside count_down when the wait ends.
  const auto done = std::make_shared<std::latch>(helpers);
  for (size_t i = 0; i < helpers; ++i) {
    Schedule([&drain, done] {
      drain();
      done->count_down();
    });
  }
  drain();
  done->wait();
}

std::function<void()> ThreadPool::Next() {
  MutexLock lock(mutex_);
  while (queue_.empty() && !stopping_) lock.Wait(changed_);
  if (queue_.empty()) return nullptr;
  std::function<void()> work = std::move(queue_.front());
  queue_.pop_front();
  return work;
}

}  // namespace gradwire
