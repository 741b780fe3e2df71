#include "pserver/service/service.h"

#include "common/job/roster_file.h"
#include "common/tensor/shareable_memory.h"

namespace gradwire::pserver {
namespace {

// A checkpoint's work gives way to the trainers' messages for this long, and so never starves.
constexpr absl::Duration kLongestPostponement = absl::Milliseconds(1);

ServerOptions With(ServerOptions options, BufferPool buffers, ThreadPool& helpers) {
  options.buffers = std::move(buffers);
  options.helpers = &helpers;
  return options;
}

}  // namespace

Service::Service(const ServerOptions& options, int threads,
                 std::function<void(const std::string&)> log, Access access)
    : log_(std::move(log)),
      tracer_(options.tracer),
      roster_file_(options.roster_file),
      helpers_(threads - 1),
      host_(With(options, buffers_, helpers_), clock_.Now(), ReadRosterFile(roster_file_)),
      transport_(kTrainMethod, Route::kAuto, std::move(access)),
      row_threads_(options.table_dir.empty() ? 0 : 4) {
  transport_.Answer(kStatusMethod, [this] {
    v1::PserverStatus status = host_.Status(clock_.Now());
    status.set_resident_bytes(OwnResidentBytes());
    status.set_refused_calls(transport_.refused_calls());
    return status.SerializeAsString();
  });
  transport_.ReceiveInto(buffers_);
  transport_.UseThreads(helpers_);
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
      Apply(host_.Stop(now, signal));
    } else if (now >= next_tick) {
      next_tick = now + AwakeClock::kTick;
      if (launcher_.HasBeaten()) Apply(host_.TrainersAreAlive(now));
      if (!outcome_) Apply(host_.Tick(now));
    } else {
      const bool has_work = !waiting_.empty() || !postponed_.empty();
      auto event = transport_.Next(has_work ? absl::ZeroDuration() : next_tick - now);
      if (event) Dispatch(*event);
      const bool is_idle = !event && waiting_.empty();
      CollectTasks();
      if (!postponed_.empty() && (is_idle || now > postponed_since_ + kLongestPostponement)) {
        for (Task& task : std::exchange(postponed_, {})) HandBack(task);
      }
    }
  }
  transport_.Drain();
  return *outcome_;
}

void Service::Dispatch(const Transport::Event& event) {
  const absl::Time now = clock_.Now();
  if (const auto fetch = fetches_.find(event.stream); fetch != fetches_.end()) {
    const FetchKey key = fetch->second;
    if (event.kind == Transport::Event::kFrame) return Apply(host_.Fetched(now, key, event.frame));
    fetches_.erase(fetch);
    return Apply(host_.Fetched(
        now, key, event.status.ok() ? absl::UnavailableError("the stream ended") : event.status));
  }
  switch (event.kind) {
    case Transport::Event::kAccepted:
      return Apply(host_.Accepted(now, event.stream, event.peer));
    case Transport::Event::kFrame: {
      const Tracer::Span span(tracer_.get(), "receive");
      return Apply(host_.Received(now, event.stream, event.frame));
    }
    case Transport::Event::kClosed:
      return Apply(host_.Closed(now, event.stream, event.status));
  }
}

void Service::RunTask(Task& task) const {
  const Tracer::Span span(tracer_.get(), task.name);
  task.result = std::exchange(task.run, nullptr)();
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
    if (task.kind != Task::kCheckpointFile) {
      HandBack(task);
      continue;
    }
    if (postponed_.empty()) postponed_since_ = clock_.Now();
    postponed_.push_back(std::move(task));
  }
}

void Service::HandBack(Task& task) {
  const Tracer::Span span(tracer_.get(), "send");
  if (!outcome_) Apply(host_.TaskDone(clock_.Now(), task));
}

void Service::SendFetch(const Fetch& fetch) {
  auto stream =
      std::ranges::find_if(fetches_, [&](auto& each) { return each.second == fetch.key; });
  if (fetch.connect_to) {
    if (stream != fetches_.end()) transport_.Close(fetches_.extract(stream).key());
    stream = fetches_.emplace(transport_.Connect(*fetch.connect_to), fetch.key).first;
  }
  if (stream != fetches_.end()) transport_.Send(stream->first, fetch.frame);
}

void Service::Apply(Effects effects) {
  // The launcher must know of a new roster before any process exits because of it.
  if (effects.roster && !roster_file_.empty()) {
    if (const absl::Status written = WriteRosterFile(roster_file_, *effects.roster); !written.ok())
      log_(absl::StrCat("warning: ", written.message()));
  }
  if (effects.queue_limit > queue_limit_)
    transport_.SetQueueLimit(queue_limit_ = effects.queue_limit);
  if (effects.longest_pause) transport_.Pace(*effects.longest_pause);
  for (auto& [stream, frame] : effects.sends) transport_.Send(stream, std::move(frame));
  for (const auto& [stream, status] : effects.closes) {
    if (!status.ok()) transport_.Discard(stream);
    if (const std::optional<Frame> farewell = FarewellOf(status))
      transport_.Send(stream, *farewell);
    transport_.Close(stream, status);
  }
  for (const Fetch& fetch : effects.fetches) SendFetch(fetch);
  for (Task& task : effects.tasks) {
    ThreadPool* pool = pool_ ? &*pool_ : nullptr;
    if (task.kind == Task::kCheckpointFile) pool = &checkpoint_thread_;
    if (task.kind == Task::kRowFile) pool = &row_threads_;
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
