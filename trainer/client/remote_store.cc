#include "trainer/client/remote_store.h"

#include <algorithm>
#include <functional>
#include <thread>

#include "common/base/clock.h"
#include "common/base/mutex.h"
#include "common/rpc/transport.h"

namespace gradwire {
namespace {

class RemoteStore : public ParameterStore {
 public:
  RemoteStore(SessionOptions options, v1::Plan plan, std::vector<float*> tensors,
              std::function<absl::Status()> interruption)
      : endpoints_(options.endpoints),
        interruption_(std::move(interruption)),
        session_(std::move(options), std::move(plan), std::move(tensors), clock_.Now()),
        streams_(endpoints_.size()),
        thread_([this] { Serve(); }) {}

  ~RemoteStore() override {
    RemoteStore::Abort(absl::CancelledError("it left without finishing"));
    thread_.join();
  }

  absl::Status Start() override { return AwaitVersion(0, nullptr).status(); }

  std::vector<std::string> Addresses() override {
    MutexLock lock(mutex_);
    return addresses_;
  }

  void Push(uint32_t tensor, const float* gradient) override {
    Post([=, this](absl::Time now) { return session_.Push(now, tensor, gradient); });
  }

  void Commit(v1::Commit commit) override {
    Post([this, commit = std::move(commit)](absl::Time now) {
      return session_.Commit(now, commit);
    });
  }

  absl::StatusOr<v1::StepTotals> AwaitStep(const OnBlock& on_block) override {
    return AwaitVersion(++awaited_step_, on_block);
  }

  absl::Status Finish() override {
    Post([this](absl::Time now) { return session_.Finish(now); });
    MutexLock lock(mutex_);
    while (!outcome_) lock.Wait(changed_);
    return *outcome_;
  }

  void Abort(const absl::Status& cause) override {
    Post([this, cause](absl::Time now) { return session_.Abort(now, cause); });
  }

 private:
  using Command = std::function<Session::Effects(absl::Time)>;

  void Post(Command command) {
    {
      MutexLock lock(mutex_);
      if (outcome_) return;
      commands_.push_back(std::move(command));
    }
    transport_.Wake();
  }

  // The session has the deadlines.
  absl::StatusOr<v1::StepTotals> AwaitVersion(int64_t version, const OnBlock& on_block) {
    while (true) {
      std::vector<const v1::Block*> blocks;
      {
        MutexLock lock(mutex_);
        wants_blocks_ = on_block != nullptr;
        while (version_ < version && !outcome_ && (!wants_blocks_ || arrived_.empty()))
          lock.Wait(changed_);
        if (outcome_) return outcome_->ok() ? Refused("the job has finished") : *outcome_;
        blocks.swap(arrived_);
        if (!wants_blocks_ || blocks.empty()) return totals_;
      }
      for (const v1::Block* block : blocks) on_block(*block);
    }
  }

  // The rest runs on the store's thread.

  void Serve() {
    absl::Time next_tick = clock_.Now();
    while (!session_.outcome()) {
      const absl::Time now = clock_.Now();
      if (now >= next_tick) {
        next_tick = now + AwakeClock::kTick;
        const absl::Status interrupted = interruption_ ? interruption_() : absl::OkStatus();
        Apply(interrupted.ok() ? session_.Tick(now) : session_.Abort(now, interrupted));
      } else if (const auto event = transport_.Next(next_tick - now)) {
        Dispatch(*event);
      }
      for (const Command& command : TakeCommands()) Apply(command(clock_.Now()));
      Publish();
    }
    transport_.Drain();
  }

  std::vector<Command> TakeCommands() {
    MutexLock lock(mutex_);
    return std::exchange(commands_, {});
  }

  void Dispatch(const Transport::Event& event) {
    const size_t pserver =
        std::find(streams_.begin(), streams_.end(), event.stream) - streams_.begin();
    GW_CHECK(pserver < streams_.size());
    Apply(event.kind == Transport::Event::kFrame
              ? session_.Received(clock_.Now(), pserver, event.frame)
              : session_.Closed(clock_.Now(), pserver, event.status));
  }

  void Apply(const Session::Effects& effects) {
    for (const uint32_t i : effects.connects) streams_[i] = transport_.Connect(endpoints_[i]);
    for (const uint32_t i : effects.discards) transport_.Discard(streams_[i]);
    for (const auto& [i, frame] : effects.sends) transport_.Send(streams_[i], frame);
    for (const uint32_t i : effects.closes) transport_.Close(streams_[i]);
  }

  void Publish() {
    {
      MutexLock lock(mutex_);
      const Exchange& exchange = session_.exchange();
      if (std::exchange(published_step_, exchange.step()) != exchange.step()) published_blocks_ = 0;
      const bool more = published_blocks_ < exchange.arrivals().size();
      while (published_blocks_ < exchange.arrivals().size()) {
        arrived_.push_back(
            &exchange.plan().trainer().blocks(exchange.arrivals()[published_blocks_++]));
      }
      const int64_t version = session_.idle() ? session_.step() : version_;
      if (version == version_ && !session_.outcome() && !(more && wants_blocks_)) return;
      if (version_ < 0) addresses_ = session_.addresses();
      version_ = version;
      totals_ = session_.totals();
      outcome_ = session_.outcome();
    }
    changed_.notify_all();
  }

  const std::vector<std::string> endpoints_;
  const std::function<absl::Status()> interruption_;
  int64_t awaited_step_ = 0;
  AwakeClock clock_;
  Session session_;
  Transport transport_{kTrainMethod};
  std::vector<StreamId> streams_;
  // How many of that step's arrivals have been published.
  uint64_t published_step_ = 0;
  size_t published_blocks_ = 0;

  Mutex mutex_;
  std::condition_variable changed_;
  std::vector<Command> commands_ ABSL_GUARDED_BY(mutex_);
  int64_t version_ ABSL_GUARDED_BY(mutex_) = -1;
  std::vector<const v1::Block*> arrived_ ABSL_GUARDED_BY(mutex_);
  bool wants_blocks_ ABSL_GUARDED_BY(mutex_) = false;
  v1::StepTotals totals_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> addresses_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace

std::unique_ptr<ParameterStore> NewRemoteStore(SessionOptions options, v1::Plan plan,
                                               std::vector<float*> tensors,
                                               std::function<absl::Status()> interruption) {
  return std::make_unique<RemoteStore>(std::move(options), std::move(plan), std::move(tensors),
                                       std::move(interruption));
}

}  // namespace gradwire
