#include "trainer/client/system_runtime.h"

#include <algorithm>
#include <future>
#include <thread>

#include "common/base/clock.h"
#include "common/base/machine.h"
#include "common/base/mutex.h"
#include "common/base/report.h"
#include "common/process/launcher_heartbeat.h"
#include "common/tensor/shareable_memory.h"
#include "common/transport/shared_loop.h"
#include "common/transport/transport.h"

namespace gradwire {
namespace {

class ThreadDriver : public SessionDriver {
 public:
  ThreadDriver(SessionOptions options, StoreContents contents)
      : options_(std::move(options)),
        transport_(kTrainMethod, options_.route, options_.access),
        streams_(options_.placement.replicas_size()),
        session_(options_, std::move(contents), clock_.Now()) {
    transport_.ReceiveInPlace([this](StreamId stream, const std::string& header, size_t bytes) {
      MutexLock lock(session_mutex_);
      return session_.Place(LinkOf(stream), header, bytes);
    });
    if (const absl::Status started = loop_.Start(); !started.ok())
      Run([&](Session& session) { session.Abort(started); });
  }

  void Post(Command command, bool lazy) override {
    {
      MutexLock lock(commands_mutex_);
      commands_.push_back(std::move(command));
    }
    if (!lazy) loop_.Notify();
  }

  void Await(Condition condition, absl::Duration patience) override {
    if (HasCommands()) loop_.Notify();
    Waiter waiter{condition};
    {
      MutexLock lock(session_mutex_);
      if (condition(session_) || session_.result()) return;
      waiters_.push_back(&waiter);
    }
    loop_.Await([&] { return waiter.done.load(); },
                MonotonicSeconds() + absl::ToDoubleSeconds(patience));
    MutexLock lock(session_mutex_);
    std::erase(waiters_, &waiter);
  }

 private:
  // The loop tests the condition after each event.
  struct Waiter {
    Condition condition;
    std::atomic<bool> done = false;
  };

  bool HasCommands() {
    MutexLock lock(commands_mutex_);
    return !commands_.empty();
  }

  // The rest runs within the loop.

  bool Turn(double seconds) {
    const std::vector<Command> commands = TakeCommands();
    for (const Command& command : commands) Run(command);
    if (const absl::Time now = clock_.Now(); now >= next_tick_) {
      next_tick_ = now + AwakeClock::kTick;
      const absl::Status cause = options_.interruption ? options_.interruption() : absl::OkStatus();
      Run([&](Session& s) { cause.ok() ? s.Tick() : s.Abort(cause); });
    } else if (now >= next_report_) {
      next_report_ = now + kLongestHeartbeatInterval;
      Run([bytes = OwnResidentBytes()](Session& s) { s.Report(bytes); });
    } else if (commands.empty()) {
      HandleNextEvent(std::min(absl::Seconds(seconds), next_tick_ - now));
    }
    transport_.Flush();
    return !over_;
  }

  void HandleNextEvent(absl::Duration wait) {
    const std::optional<Transport::Event> event = transport_.Next(wait);
    if (!event) return;
    const uint32_t link = LinkOf(event->stream);
    Run([&](Session& s) {
      event->kind == Transport::Event::kFrame ? s.Received(link, event->frame)
                                              : s.Closed(link, event->status);
    });
  }

  uint32_t LinkOf(StreamId stream) const {
    const size_t link = std::ranges::find(streams_, stream) - streams_.begin();
    GW_CHECK(link < streams_.size());
    return link;
  }

  std::vector<Command> TakeCommands() {
    MutexLock lock(commands_mutex_);
    return std::exchange(commands_, {});
  }

  void Run(absl::FunctionRef<void(Session&)> event) {
    Session::Effects effects;
    {
      MutexLock lock(session_mutex_);
      effects = session_.Handle(clock_.Now(), event);
      // This comes before any caller goes on, since that may free what the streams have borrowed.
      Apply(effects);
      over_ = session_.result().has_value();
      for (Waiter* waiter : waiters_) {
        if (!waiter->done && (waiter->condition(session_) || over_)) waiter->done = true;
      }
    }
    // Trainer 0 speaks for all, except about a wait where no launcher gathers their output.
    for (const std::string& note : effects.notes) {
      if (options_.trainer == 0) Log(note);
    }
    if (effects.waiting && (options_.trainer == 0 || !has_launcher_)) Log(*effects.waiting);
  }

  void Apply(StreamEffects& effects) {
    for (const uint32_t i : effects.cuts) {
      transport_.Discard(streams_[i]);
      transport_.Close(streams_[i]);
    }
    for (const uint32_t i : effects.connects)
      streams_[i] =
          transport_.Connect(options_.endpoints[options_.placement.replicas(i).pserver()]);
    for (const uint32_t i : effects.discards) transport_.Discard(streams_[i]);
    for (auto& [i, frame] : effects.sends) transport_.Send(streams_[i], std::move(frame));
    for (const uint32_t i : effects.closes) transport_.Close(streams_[i]);
  }

  const SessionOptions options_;
  const bool has_launcher_ = LauncherHeartbeat().present();
  AwakeClock clock_;
  Transport transport_;
  // By link.
  std::vector<StreamId> streams_;
  absl::Time next_tick_ = clock_.Now();
  absl::Time next_report_ = next_tick_;
  bool over_ = false;

  Mutex commands_mutex_;
  std::vector<Command> commands_ ABSL_GUARDED_BY(commands_mutex_);
  Mutex session_mutex_;
  Session session_ ABSL_GUARDED_BY(session_mutex_);
  std::vector<Waiter*> waiters_ ABSL_GUARDED_BY(session_mutex_);
  // It is last, so that it has ended before the rest is gone.
  SharedLoop loop_{{.turn = std::bind_front(&ThreadDriver::Turn, this),
                    .interrupt = [this] { transport_.Wake(); },
                    .finish = [this] { transport_.Drain(); }}};
};

class ThreadJob : public BackgroundJob {
 public:
  explicit ThreadJob(std::function<void()> work)
      : ended_(std::async(std::launch::async, std::move(work))) {}

  bool HasEnded(bool wait) override {
    if (wait) ended_.wait();
    return ended_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

 private:
  std::future<void> ended_;
};

class RealRuntime : public Runtime {
 public:
  std::unique_ptr<SessionDriver> Drive(SessionOptions options, StoreContents contents) override {
    return std::make_unique<ThreadDriver>(std::move(options), std::move(contents));
  }
  std::unique_ptr<BackgroundJob> InBackground(std::function<void()> work) override {
    return std::make_unique<ThreadJob>(std::move(work));
  }
  Disk& disk() override { return RealDisk(); }
  uint64_t NewId() override { return RandomId(); }
  void Log(const std::string& line) override { gradwire::Log(line); }
};

}  // namespace

Runtime& SystemRuntime() {
  static RealRuntime runtime;
  return runtime;
}

}  // namespace gradwire
