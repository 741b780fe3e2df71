#include "trainer/client/remote_store.h"

#include <algorithm>
#include <functional>
#include <map>
#include <thread>

#include "common/base/clock.h"
#include "common/base/machine.h"
#include "common/base/mutex.h"
#include "common/base/report.h"
#include "common/process/launcher_heartbeat.h"
#include "common/transport/transport.h"
#include "trainer/client/questions.h"

namespace gradwire {
namespace {

class RemoteStore : public ParameterStore {
 public:
  RemoteStore(SessionOptions options, StoreContents contents,
              std::function<absl::Status()> interruption)
      : endpoints_(options.endpoints),
        speaks_(options.trainer == 0),
        interruption_(std::move(interruption)),
        transport_(kTrainMethod, options.route, options.access),
        session_(std::move(options), std::move(contents), clock_.Now()),
        streams_(session_.links()),
        thread_([this] { Serve(); }) {}

  ~RemoteStore() override {
    RemoteStore::Abort(absl::CancelledError("it left without finishing"));
    thread_.join();
  }

  absl::Status Start() override {
    GW_RETURN_IF_ERROR(AwaitVersion(0, nullptr).status());
    awaited_step_ = round().started.version();
    return absl::OkStatus();
  }

  Round round() override {
    MutexLock lock(mutex_);
    return round_;
  }

  absl::Status AwaitTrouble(absl::Duration patience) override {
    const double deadline = MonotonicSeconds() + absl::ToDoubleSeconds(patience);
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
      MutexLock lock(mutex_);
      if (outcome_ || MonotonicSeconds() >= deadline) return outcome_.value_or(absl::OkStatus());
    }
  }

  void PushPart(uint32_t tensor, const float* gradient, size_t ready) override {
    Post([=, this](absl::Time now) { return session_.Push(now, tensor, gradient, ready); });
  }

  void PushRows(std::vector<Rows> gradients) override {
    if (const absl::Status size = CheckPushSize(plan(), gradients); !size.ok()) return Abort(size);
    Post([this, gradients = std::move(gradients)](absl::Time now) {
      return session_.PushRows(now, gradients);
    });
  }

  void Commit(v1::Commit commit) override {
    // A push or a wait follows, which spares the store's thread one waking.
    MutexLock lock(mutex_);
    commands_.emplace_back([this, commit = std::move(commit)](absl::Time now) {
      return session_.Commit(now, commit);
    });
  }

  absl::StatusOr<v1::StepTotals> AwaitStep(const OnBlock& on_block) override {
    return AwaitVersion(++awaited_step_, on_block);
  }

  absl::StatusOr<bool> AwaitBlocks(const OnBlock& on_block) override {
    return AwaitArrivals(awaited_step_ + 1, on_block);
  }

  absl::Status ReadRows(absl::Span<const RowQuery> queries, bool training) override {
    GW_ASSIGN_OR_RETURN(const auto questions, AskToRead(plan(), queries, training));
    uint64_t ticket = Ask(questions);
    for (const Question& question : questions) {
      GW_ASSIGN_OR_RETURN(const Answer answer, AwaitAnswer(ticket++));
      GW_RETURN_IF_ERROR(TakeRead(plan(), queries, question.pserver, answer));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<OwnedRows> ScanRows(const RowScan& scan) override {
    OwnedRows all{scan.table};
    for (RowScan rest = scan; rest.bucket < kBuckets && rest.count > 0;) {
      GW_ASSIGN_OR_RETURN(const Answer answer, AwaitAnswer(Ask({AskToScan(plan(), rest)})));
      GW_ASSIGN_OR_RETURN(const OwnedRows part, TakeScan(plan(), rest, answer));
      all.ids.insert(all.ids.end(), part.ids.begin(), part.ids.end());
      all.values.insert(all.values.end(), part.values.begin(), part.values.end());
      // The next pserver's buckets begin where this one's end.
      rest.bucket = Place::Of(scan.table, rest.bucket, endpoints_.size()).Buckets(scan.table).end;
      rest.first = 0;
      rest.count -= part.ids.size();
    }
    return all;
  }

  absl::StatusOr<std::vector<std::vector<v1::TableCount>>> CountRows() override {
    v1::Question question;
    question.mutable_count_rows();
    GW_ASSIGN_OR_RETURN(const std::vector<v1::Answer> answers, AskAll(question));
    std::vector<std::vector<v1::TableCount>> counts;
    for (const v1::Answer& answer : answers) {
      if (answer.counts_size() != plan().trainer().tables_size()) {
        return Invalid("pserver ", counts.size(), " counted ", answer.counts_size(), " tables");
      }
      counts.emplace_back(answer.counts().begin(), answer.counts().end());
    }
    return counts;
  }

  absl::StatusOr<Payload> ReadState(v1::StatePage& page) override {
    Question question;
    GW_ASSIGN_OR_RETURN(question.pserver, ShardOf(plan(), page, nullptr));
    *question.body.mutable_read_state() = page;
    GW_ASSIGN_OR_RETURN(Answer answer, AwaitAnswer(Ask({question})));
    page = answer.body.page();
    return std::move(answer.payload);
  }

  absl::Status WriteState(const v1::StatePage& page, Payload payload) override {
    Question question{.payload = std::move(payload)};
    GW_ASSIGN_OR_RETURN(question.pserver, ShardOf(plan(), page, nullptr));
    *question.body.mutable_write_state() = page;
    return AwaitAnswer(Ask({question})).status();
  }

  absl::StatusOr<v1::Answer> Claim(v1::Claim claim) override {
    Question question;
    claim.set_turn(++claims_);
    *question.body.mutable_claim() = std::move(claim);
    GW_ASSIGN_OR_RETURN(Answer answer, AwaitAnswer(Ask({question})));
    return std::move(answer.body);
  }

  absl::Status Snapshot(uint64_t steps) override {
    v1::Question question;
    question.set_snapshot(steps);
    return AskAll(question).status();
  }

  absl::StatusOr<std::vector<v1::CheckpointFile>> AwaitWritten(uint64_t steps) override {
    v1::Question question;
    question.set_await_written(steps);
    GW_ASSIGN_OR_RETURN(const std::vector<v1::Answer> answers, AskAll(question));
    return FilesOf(answers);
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

  // It never changes, so any thread may read it.
  const v1::Plan& plan() const { return session_.plan(); }

  // Asks each shard the same.
  absl::StatusOr<std::vector<v1::Answer>> AskAll(const v1::Question& body) {
    std::vector<Question> questions(endpoints_.size(), Question{.body = body});
    for (size_t i = 0; i < questions.size(); ++i) questions[i].pserver = i;
    std::vector<v1::Answer> answers;
    for (uint64_t ticket = Ask(questions); answers.size() < questions.size(); ++ticket) {
      GW_ASSIGN_OR_RETURN(Answer answer, AwaitAnswer(ticket));
      answers.push_back(std::move(answer.body));
    }
    return answers;
  }

  void Post(Command command) {
    {
      MutexLock lock(mutex_);
      if (outcome_) return;
      commands_.push_back(std::move(command));
    }
    transport_.Wake();
  }

  // Returns the first one's ticket, which the others' follow.
  uint64_t Ask(std::vector<Question> questions) {
    uint64_t first = 0;
    {
      MutexLock lock(mutex_);
      first = next_ticket_;
      for (Question& question : questions) {
        question.body.set_ticket(next_ticket_++);
        commands_.emplace_back([this, question = std::move(question)](absl::Time now) {
          return session_.Ask(now, question);
        });
      }
    }
    transport_.Wake();
    return first;
  }

  absl::StatusOr<Answer> AwaitAnswer(uint64_t ticket) {
    MutexLock lock(mutex_);
    while (!answers_.contains(ticket) && !outcome_) lock.Wait(changed_);
    if (outcome_) return WhyOver(*outcome_);
    return std::move(answers_.extract(ticket).mapped());
  }

  static absl::Status WhyOver(const absl::Status& outcome) {
    return outcome.ok() ? Refused("the job has finished") : outcome;
  }

  // Returns whether the version is still to come. The session has the deadlines.
  absl::StatusOr<bool> AwaitArrivals(int64_t version, const OnBlock& on_block) {
    std::vector<const v1::Block*> blocks;
    bool open = false;
    {
      MutexLock lock(mutex_);
      wants_blocks_ = on_block != nullptr;
      if (!commands_.empty()) transport_.Wake();
      while (version_ < version && !outcome_ && (!wants_blocks_ || arrived_.empty()))
        lock.Wait(changed_);
      wants_blocks_ = false;
      if (outcome_) return WhyOver(*outcome_);
      blocks.swap(arrived_);
      open = version_ < version;
    }
    for (const v1::Block* block : blocks) {
      if (on_block) on_block(*block);
    }
    return open;
  }

  absl::StatusOr<v1::StepTotals> AwaitVersion(int64_t version, const OnBlock& on_block) {
    for (bool open = true; open;) {
      GW_ASSIGN_OR_RETURN(open, AwaitArrivals(version, on_block));
    }
    MutexLock lock(mutex_);
    return totals_;
  }

  // The rest runs on the store's thread.

  void Serve() {
    absl::Time next_tick = clock_.Now(), next_report = next_tick;
    while (!session_.outcome()) {
      const absl::Time now = clock_.Now();
      if (now >= next_tick) {
        next_tick = now + AwakeClock::kTick;
        const absl::Status interrupted = interruption_ ? interruption_() : absl::OkStatus();
        Apply(interrupted.ok() ? session_.Tick(now) : session_.Abort(now, interrupted));
      } else if (now >= next_report) {
        next_report = now + kLongestHeartbeatInterval;
        Apply(session_.Report(now, ResidentBytes()));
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
    const size_t link =
        std::find(streams_.begin(), streams_.end(), event.stream) - streams_.begin();
    GW_CHECK(link < streams_.size());
    Apply(event.kind == Transport::Event::kFrame
              ? session_.Received(clock_.Now(), link, event.frame)
              : session_.Closed(clock_.Now(), link, event.status));
  }

  void Apply(Session::Effects effects) {
    for (const uint32_t i : effects.cuts) {
      transport_.Discard(streams_[i]);
      transport_.Close(streams_[i]);
    }
    for (const uint32_t i : effects.connects)
      streams_[i] = transport_.Connect(endpoints_[session_.PserverOf(i)]);
    for (const std::string& note : effects.notes) {
      if (speaks_) Log(note);
    }
    if (effects.waiting && (speaks_ || !shares_a_terminal_)) Log(*effects.waiting);
    for (const uint32_t i : effects.discards) transport_.Discard(streams_[i]);
    for (const auto& [i, frame] : effects.sends) transport_.Send(streams_[i], frame);
    for (const uint32_t i : effects.closes) transport_.Close(streams_[i]);
    if (effects.answers.empty()) return;
    {
      MutexLock lock(mutex_);
      for (Answer& answer : effects.answers) answers_[answer.body.ticket()] = std::move(answer);
    }
    changed_.notify_all();
  }

  void Publish() {
    const std::vector<const v1::Block*> arrivals = session_.TakeArrivals();
    {
      MutexLock lock(mutex_);
      arrived_.insert(arrived_.end(), arrivals.begin(), arrivals.end());
      const int64_t version = session_.idle() ? session_.step() : version_;
      if (version == version_ && !session_.outcome() && (arrivals.empty() || !wants_blocks_))
        return;
      if (version_ < 0) round_ = session_.round();
      version_ = version;
      totals_ = session_.totals();
      outcome_ = session_.outcome();
    }
    changed_.notify_all();
  }

  const std::vector<std::string> endpoints_;
  const bool speaks_;
  // Under a launcher, one trainer says for all whom they wait for.
  const bool shares_a_terminal_ = LauncherHeartbeat().present();
  const std::function<absl::Status()> interruption_;
  int64_t awaited_step_ = 0;
  uint64_t claims_ = 0;
  AwakeClock clock_;
  Transport transport_;
  Session session_;
  std::vector<StreamId> streams_;

  Mutex mutex_;
  std::condition_variable changed_;
  std::vector<Command> commands_ ABSL_GUARDED_BY(mutex_);
  uint64_t next_ticket_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, Answer> answers_ ABSL_GUARDED_BY(mutex_);
  int64_t version_ ABSL_GUARDED_BY(mutex_) = -1;
  std::vector<const v1::Block*> arrived_ ABSL_GUARDED_BY(mutex_);
  bool wants_blocks_ ABSL_GUARDED_BY(mutex_) = false;
  v1::StepTotals totals_ ABSL_GUARDED_BY(mutex_);
  Round round_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace

std::unique_ptr<ParameterStore> NewRemoteStore(SessionOptions options, StoreContents contents,
                                               std::function<absl::Status()> interruption) {
  return std::make_unique<RemoteStore>(std::move(options), std::move(contents),
                                       std::move(interruption));
}

}  // namespace gradwire
