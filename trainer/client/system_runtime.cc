#include "trainer/client/system_runtime.h"

#include <algorithm>
#include <future>
#include <thread>

#include "common/base/clock.h"
#include "common/base/machine.h"
#include "common/base/mutex.h"
#include "common/base/report.h"
#include "common/process/launcher_heartbeat.h"
#include "common/transport/transport.h"

namespace gradwire {
namespace {

class ThreadDriver : public SessionDriver {
 public:
  ThreadDriver(SessionOptions options, StoreContents contents)
      : options_(std::move(options)),
        transport_(kTrainMethod, options_.route, options_.access),
        streams_(options_.placement.replicas_size()),
        session_(options_, std::move(contents), clock_.Now()),
        thread_([this] { Serve(); }) {}

  void Post(Command command, bool lazy) override {
    {
      MutexLock lock(commands_mutex_);
      commands_.push_back(std::move(command));
    }
    if (!lazy) transport_.Wake();
  }

  void Await(Condition condition, absl::Duration patience) override {
    if (MutexLock lock(commands_mutex_); !commands_.empty()) transport_.Wake();
    const double deadline = MonotonicSeconds() + absl::ToDoubleSeconds(patience);
    MutexLock lock(session_mutex_);
    Waiter waiter{condition, condition(session_) || session_.result().has_value()};
    waiters_.push_back(&waiter);
    while (!waiter.done && MonotonicSeconds() < deadline)
      lock.WaitFor(changed_, std::min(3600.0, deadline - MonotonicSeconds()));
    std::erase(waiters_, &waiter);
  }

 private:
  // The driver's thread tests the condition after each event, and wakes the caller only once.
  struct Waiter {
    Condition condition;
    bool done = false;
  };

  // The rest runs on the driver's thread.

  void Serve() {
    for (absl::Time next_tick = clock_.Now(), next_report = next_tick; !over_;) {
      if (const absl::Time now = clock_.Now(); now >= next_tick) {
        next_tick = now + AwakeClock::kTick;
        const absl::Status cause =
            options_.interruption ? options_.interruption() : absl::OkStatus();
        Run([&](Session& s) { cause.ok() ? s.Tick() : s.Abort(cause); });
      } else if (now >= next_report) {
        next_report = now + kLongestHeartbeatInterval;
        Run([bytes = ResidentBytes()](Session& s) { s.Report(bytes); });
      } else if (const auto event = transport_.Next(next_tick - now)) {
        const size_t link = std::ranges::find(streams_, event->stream) - streams_.begin();
        GW_CHECK(link < streams_.size());
        Run([&](Session& s) {
          event->kind == Transport::Event::kFrame ? s.Received(link, event->frame)
                                                  : s.Closed(link, event->status);
        });
      }
      for (const Command& command : TakeCommands()) Run(command);
    }
    transport_.Drain();
  }

  std::vector<Command> TakeCommands() {
    MutexLock lock(commands_mutex_);
    return std::exchange(commands_, {});
  }

  void Run(absl::FunctionRef<void(Session&)> event) {
    Session::Effects effects;
    bool wakes = false;
    {
      MutexLock lock(session_mutex_);
      effects = session_.Handle(clock_.Now(), event);
      // This comes before any caller goes on, since that may free what the streams have borrowed.
      Apply(effects);
      over_ = session_.result().has_value();
      for (Waiter* waiter : waiters_) {
        if (!waiter->done && (waiter->condition(session_) || over_)) wakes = waiter->done = true;
      }
    }
    if (wakes) changed_.notify_all();
    // Trainer 0 speaks for all, except about a wait where no launcher gathers their output.
    for (const std::string& note : effects.notes) {
      if (options_.trainer == 0) Log(note);
    }
    if (effects.waiting && (options_.trainer == 0 || !has_launcher_)) Log(*effects.waiting);
  }

  void Apply(const StreamEffects& effects) {
    for (const uint32_t i : effects.cuts) {
      transport_.Discard(streams_[i]);
      transport_.Close(streams_[i]);
    }
    for (const uint32_t i : effects.connects)
      streams_[i] =
          transport_.Connect(options_.endpoints[options_.placement.replicas(i).pserver()]);
    for (const uint32_t i : effects.discards) transport_.Discard(streams_[i]);
    for (const auto& [i, frame] : effects.sends) transport_.Send(streams_[i], frame);
    for (const uint32_t i : effects.closes) transport_.Close(streams_[i]);
  }

  const SessionOptions options_;
  const bool has_launcher_ = LauncherHeartbeat().present();
  AwakeClock clock_;
  Transport transport_;
  // By link.
  std::vector<StreamId> streams_;
  bool over_ = false;

  Mutex commands_mutex_;
  std::vector<Command> commands_ ABSL_GUARDED_BY(commands_mutex_);
  Mutex session_mutex_;
  Session session_ ABSL_GUARDED_BY(session_mutex_);
  std::vector<Waiter*> waiters_ ABSL_GUARDED_BY(session_mutex_);
  std::condition_variable changed_;
  // It is last, so that it has ended before the rest is gone.
  std::jthread thread_;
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
