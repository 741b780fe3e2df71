#include "trainer/client/system_runtime.h"

#include <algorithm>
#include <future>
#include <map>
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
      : interruption_(options.interruption),
        transport_(kTrainMethod, options.route, options.access),
        session_(std::make_unique<Session>(std::move(options), std::move(contents), clock_.Now())) {
    transport_.ReceiveInPlace([this](StreamId stream, const std::string& header, size_t bytes) {
      MutexLock lock(session_mutex_);
      const std::optional<uint32_t> link = LinkOf(stream);
      return link ? session_->Place(*link, header, bytes) : std::nullopt;
    });
    if (const absl::Status started = loop_.Start(); !started.ok())
      Run([&](Session& session) { session.Abort(started); });
  }

  ~ThreadDriver() override {
    is_ending_ = true;
    Post([](Session&) {}, false);
  }

  bool Restart(const SessionOptions& options, const StoreContents& contents) override {
    {
      MutexLock lock(session_mutex_);
      if (!awaits_restart_) return false;
      awaits_restart_ = false;
      streams_.clear();
      ++restarts_;
      session_ = std::make_unique<Session>(options, contents, last_event_);
    }
    Post(&Session::Tick, true);
    return true;
  }

  void Post(Command command, bool lazy) override {
    {
      MutexLock lock(commands_mutex_);
      commands_.push_back({std::move(command), restarts_});
    }
    if (!lazy) loop_.Notify();
  }

  void Await(Condition condition, absl::Duration patience) override {
    if (HasCommands()) loop_.Notify();
    Waiter waiter{condition};
    {
      MutexLock lock(session_mutex_);
      if (condition(*session_) || session_->result()) return;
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

  // A command that its session has not lived to see must not reach the next.
  struct Posted {
    Command command;
    uint64_t restarts = 0;
  };

  bool HasCommands() {
    MutexLock lock(commands_mutex_);
    return !commands_.empty();
  }

  // The rest runs within the loop.

  bool Turn(double seconds) {
    const std::vector<Posted> commands = TakeCommands();
    for (const Posted& posted : commands) {
      Run([&](Session& session) {
        if (posted.restarts == restarts_) posted.command(session);
      });
    }
    if (const absl::Time now = clock_.Now(); now >= next_tick_) {
      next_tick_ = now + AwakeClock::kTick;
      const absl::Status cause = interruption_ ? interruption_() : absl::OkStatus();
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
    if (event->kind == Transport::Event::kClosed) {
      MutexLock lock(session_mutex_);
      std::erase_if(parked_, [&](const auto& each) { return each.second == event->stream; });
    }
    Run([&](Session& s) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      const std::optional<uint32_t> link = LinkOf(event->stream);
      if (!link) return;
      event->kind == Transport::Event::kFrame ? s.Received(*link, event->frame)
                                              : s.Closed(*link, event->status);
    });
  }

  // A stream that is parked has no link.
  std::optional<uint32_t> LinkOf(StreamId stream) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(session_mutex_) {
    const auto found = std::ranges::find(streams_, stream);
    return found == streams_.end() ? std::nullopt
                                   : std::optional<uint32_t>(found - streams_.begin());
  }

  std::vector<Posted> TakeCommands() {
    MutexLock lock(commands_mutex_);
    return std::exchange(commands_, {});
  }

  void Run(absl::FunctionRef<void(Session&)> event) {
    Session::Effects effects;
    bool leads = false;
    {
      MutexLock lock(session_mutex_);
      effects = session_->Handle(last_event_ = clock_.Now(), event);
      // This comes before any caller goes on, since that may free what the streams have borrowed.
      Apply(effects);
      const bool has_ended = session_->result().has_value();
      over_ = has_ended && !awaits_restart_;
      for (Waiter* waiter : waiters_) {
        if (!waiter->done && (waiter->condition(*session_) || has_ended)) waiter->done = true;
      }
      leads = (!effects.notes.empty() || effects.waiting) && session_->options().rank() == 0;
    }
    // The lead speaks for all, except about a wait where no launcher gathers their output.
    for (const std::string& note : effects.notes) {
      if (leads) Log(note);
    }
    if (effects.waiting && (leads || !has_launcher_)) Log(*effects.waiting);
  }

  void Apply(StreamEffects& effects) ABSL_EXCLUSIVE_LOCKS_REQUIRED(session_mutex_) {
    const wire::Layout& layout = session_->options().roster.layout();
    streams_.resize(ReplicaCount(layout));
    for (const uint32_t i : effects.cuts) {
      transport_.Discard(streams_[i]);
      transport_.Close(streams_[i]);
    }
    for (const uint32_t i : effects.parks)
      parked_.emplace(PserverOf(layout, i).endpoint(), std::exchange(streams_[i], 0));
    awaits_restart_ = (awaits_restart_ || !effects.parks.empty()) && !is_ending_;
    for (const uint32_t i : effects.connects) {
      const std::string& endpoint = PserverOf(layout, i).endpoint();
      const auto parked = parked_.extract(endpoint);
      streams_[i] = parked ? parked.mapped() : transport_.Connect(endpoint);
    }
    // A session opens all its streams at once, so those that are left lead to pservers that have
    // gone.
    if (!parked_.empty() && (!effects.connects.empty() || is_ending_)) {
      for (const auto& [endpoint, stream] : std::exchange(parked_, {})) transport_.Close(stream);
    }
    for (const uint32_t i : effects.discards) transport_.Discard(streams_[i]);
    for (auto& [i, frame] : effects.sends) transport_.Send(streams_[i], std::move(frame));
    for (const uint32_t i : effects.closes) transport_.Close(streams_[i]);
  }

  const std::function<absl::Status()> interruption_;
  const bool has_launcher_ = LauncherHeartbeat().present();
  AwakeClock clock_;
  Transport transport_;
  absl::Time next_tick_ = clock_.Now();
  absl::Time next_report_ = next_tick_;
  bool over_ = false;
  std::atomic<bool> is_ending_ = false;
  std::atomic<uint64_t> restarts_ = 0;

  Mutex commands_mutex_;
  std::vector<Posted> commands_ ABSL_GUARDED_BY(commands_mutex_);
  Mutex session_mutex_;
  std::unique_ptr<Session> session_ ABSL_GUARDED_BY(session_mutex_);
  absl::Time last_event_ ABSL_GUARDED_BY(session_mutex_);
  // By link, and by address those that the last session has left for the next.
  std::vector<StreamId> streams_ ABSL_GUARDED_BY(session_mutex_);
  std::multimap<std::string, StreamId> parked_ ABSL_GUARDED_BY(session_mutex_);
  bool awaits_restart_ ABSL_GUARDED_BY(session_mutex_) = false;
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
  double Seconds() override { return MonotonicSeconds(); }
  void Log(const std::string& line) override { gradwire::Log(line); }
};

}  // namespace

Runtime& SystemRuntime() {
  static RealRuntime runtime;
  return runtime;
}

}  // namespace gradwire
