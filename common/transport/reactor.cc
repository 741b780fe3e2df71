#include "common/transport/reactor.h"

#include "common/transport/resources.h"

#ifdef __SANITIZE_THREAD__
// One thread starts a gRPC operation, and the completion thread finishes it. TSan sees both, since
// they are inlined from gRPC's headers, but not the hand-over inside the system's library.
extern "C" const char* __tsan_default_suppressions() {  // NOLINT(bugprone-reserved-identifier)
  return "race:grpc::internal::CallOpSet*::FinalizeResult";
}
#endif

namespace gradwire {

Reactor::~Reactor() {
  queue_.Shutdown();
  if (completion_thread_.joinable()) completion_thread_.join();
  void* tag = nullptr;
  for (bool ok = false; queue_.Next(&tag, &ok);) continue;
}

absl::Status Reactor::SwitchToEpoll() {
  GW_ASSIGN_OR_RETURN(poller_, Poller::Create());
  absl::StatusOr<std::thread> thread = StartThread([this] {
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
      uses_epoll_ = true;
      Post([this, tag, ok] { Complete(tag, ok); });
    }
  });
  if (!thread.ok()) return absl::UnavailableError(thread.status().message());
  completion_thread_ = *std::move(thread);
  uses_epoll_ = true;
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<DirectChannel>> Reactor::NewDirectChannel(
    std::unique_ptr<Pipe> pipe) {
  if (!uses_epoll_) GW_RETURN_IF_ERROR(SwitchToEpoll());
  auto channel = std::make_unique<DirectChannel>(std::move(pipe), buffers_, *poller_);
  GW_RETURN_IF_ERROR(poller_->Add(*channel));
  return channel;
}

void Reactor::Write() {
  if (uses_epoll_) poller_->Write(pool_);
}

bool Reactor::Poll(double seconds) {
  if (uses_epoll_) {
    const bool served = poller_->Serve(has_posted_ ? 0 : seconds, pool_);
    return RunPosted() || served;
  }
  void* tag = nullptr;
  bool ok = false;
  if (queue_.AsyncNext(&tag, &ok, DeadlineAfter(seconds)) != grpc::CompletionQueue::GOT_EVENT)
    return false;
  Complete(tag, ok);
  RunPosted();
  return true;
}

void Reactor::Complete(void* tag, bool ok) {
  const Completion& completion = *static_cast<Completion*>(tag);
  const StreamId stream = completion.stream;
  completion.handle(ok);
  on_completed_(stream);
}

bool Reactor::RunPosted() {
  if (!has_posted_) return false;
  std::vector<std::function<void()>> posted;
  {
    MutexLock lock(mutex_);
    posted.swap(posted_);
    has_posted_ = false;
  }
  for (const std::function<void()>& work : posted) work();
  return true;
}

void Reactor::Post(std::function<void()> work) {
  {
    MutexLock lock(mutex_);
    posted_.push_back(std::move(work));
    has_posted_ = true;
  }
  Interrupt();
}

void Reactor::Interrupt() {
  if (uses_epoll_) return poller_->Wake();
  MutexLock lock(mutex_);
  if (!std::exchange(alarm_set_, true)) alarm_.Set(&queue_, DeadlineAfter(0), &on_alarm_);
}

}  // namespace gradwire
