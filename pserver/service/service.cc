#include "pserver/service/service.h"

#include "common/base/machine.h"

namespace gradwire::pserver {

Service::Service(ServerOptions options, int threads, std::function<void(const std::string&)> log,
                 Access access)
    : log_(std::move(log)),
      tracer_(options.tracer),
      server_(std::move(options), clock_.Now()),
      transport_(kTrainMethod, Route::kAuto, std::move(access)) {
  transport_.Answer(kStatusMethod, [this] {
    v1::PserverStatus status = server_.Status(clock_.Now());
    status.set_resident_bytes(ResidentBytes());
    status.set_refused_calls(transport_.refused_calls());
    return status.SerializeAsString();
  });
  if (threads > 1) pool_.emplace(threads);
}

absl::StatusOr<std::string> Service::Listen(const std::string& address) {
  return transport_.Listen(address);
}

absl::Status Service::Run() {
  absl::Time next_tick = clock_.Now();
  while (!outcome_) {
    const absl::Time now = clock_.Now();
    if (const char* signal = stop_signal_.exchange(nullptr)) {
      Apply(server_.Stop(now, signal));
    } else if (now >= next_tick) {
      next_tick = now + AwakeClock::kTick;
      if (launcher_.HasBeaten()) Apply(server_.TrainersAreAlive(now));
      if (!outcome_) Apply(server_.Tick(now));
    } else {
      auto event = transport_.Next(waiting_.empty() ? next_tick - now : absl::ZeroDuration());
      if (event) Dispatch(*event);
      CollectTasks();
    }
  }
  transport_.Drain();
  return *outcome_;
}

void Service::Dispatch(const Transport::Event& event) {
  const absl::Time now = clock_.Now();
  switch (event.kind) {
    case Transport::Event::kAccepted:
      return Apply(server_.Accepted(now, event.stream, event.peer));
    case Transport::Event::kFrame: {
      const Tracer::Span span(tracer_.get(), "receive");
      return Apply(server_.Received(now, event.stream, event.frame));
    }
    case Transport::Event::kClosed:
      return Apply(server_.Closed(now, event.stream, event.status));
  }
}

void Service::RunTask(Task& task) const {
  const Tracer::Span span(tracer_.get(), task.kind == Task::kWrite    ? "checkpoint"
                                         : task.kind == Task::kUpdate ? "update"
                                                                      : "norm");
  task.Run();
}

void Service::CollectTasks() {
  std::vector<Task> done;
  {
    MutexLock lock(mutex_);
    done.swap(done_);
  }
  if (!waiting_.empty()) {
    done.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
    RunTask(done.back());
  }
  for (Task& task : done) {
    const Tracer::Span span(tracer_.get(), "send");
    if (!outcome_) Apply(server_.TaskDone(clock_.Now(), std::move(task)));
  }
}

void Service::Apply(Effects effects) {
  if (effects.queue_limit) transport_.SetQueueLimit(*effects.queue_limit);
  for (const auto& [stream, frame] : effects.sends) transport_.Send(stream, frame);
  for (const auto& [stream, status] : effects.closes) {
    if (!status.ok()) transport_.Discard(stream);
    transport_.Close(stream, status);
  }
  for (Task& task : effects.tasks) {
    ThreadPool* pool = task.kind == Task::kWrite ? &disk_thread_ : pool_ ? &*pool_ : nullptr;
    if (pool == nullptr) {
      waiting_.push_back(std::move(task));
      continue;
    }
    pool->Schedule([this, task = std::move(task)]() mutable {
      RunTask(task);
      {
        MutexLock lock(mutex_);
        done_.push_back(std::move(task));
      }
      transport_.Wake();
    });
  }
  for (const std::string& note : effects.notes) log_(note);
  outcome_ = std::move(effects.exit);
}

}  // namespace gradwire::pserver
