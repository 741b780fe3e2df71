#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <thread>

#include "common/base/mutex.h"
#include "common/transport/grpc_channel.h"
#include "common/transport/poller.h"

namespace gradwire {

// Gives a Transport's thread all that it waits for: gRPC's completions, the direct channels, and
// work from other threads. It is internal to the Transport.
//
// A thread cannot wait in gRPC's completion queue and in epoll at once. So the Transport's thread
// waits in the queue until there is a direct channel. From then on it waits in epoll, and a second
// thread passes the completions on to it.
class Reactor {
 public:
  // `on_completed` follows the handling of each completion, with its stream.
  Reactor(grpc::CompletionQueue& queue, std::function<void(StreamId)> on_completed)
      : queue_(queue), on_completed_(std::move(on_completed)) {}
  // Shuts the queue down. No call may have an operation under way.
  ~Reactor();

  // The channel is served from now on, and must not outlive the reactor.
  absl::StatusOr<std::unique_ptr<DirectChannel>> NewDirectChannel(std::unique_ptr<Pipe> pipe);
  void ReceiveInto(BufferPool buffers) { buffers_ = std::move(buffers); }
  // The pool's threads help to copy the direct channels' bytes.
  void UseThreads(ThreadPool& pool) { pool_ = &pool; }

  // Has the direct channels write what they have taken.
  void Write();
  // Waits at most this long for anything to happen, and handles it. Returns false if nothing has.
  bool Poll(double seconds);

  // Any thread may call these two. Post runs `work` within Poll, and Interrupt ends Poll's wait.
  void Post(std::function<void()> work);
  void Interrupt();

 private:
  absl::Status SwitchToEpoll();
  void Complete(void* tag, bool ok);
  bool RunPosted();

  grpc::CompletionQueue& queue_;
  const std::function<void(StreamId)> on_completed_;
  BufferPool buffers_;
  ThreadPool* pool_ = nullptr;

  std::unique_ptr<Poller> poller_;
  // Other threads may use the poller once this is set.
  std::atomic<bool> uses_epoll_ = false;
  std::thread completion_thread_;

  Mutex mutex_;
  std::vector<std::function<void()>> posted_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> has_posted_ = false;
  grpc::Alarm alarm_ ABSL_GUARDED_BY(mutex_);
  bool alarm_set_ ABSL_GUARDED_BY(mutex_) = false;
  Completion on_alarm_{0, [this](bool) {
                         MutexLock lock(mutex_);
                         alarm_set_ = false;
                       }};
};

}  // namespace gradwire
