#include "tests/simulation/relaxed.h"

#include <algorithm>
#include <numeric>

#include "common/plan/transpiler.h"
#include "tests/simulation/scenario.h"

namespace gradwire::simulation {
namespace {

// The shared row's id is kCounters.
constexpr uint64_t kCounters = 64;

float ShareOf(uint64_t part) { return part % 100; }

class RelaxedTrainer : public Trainer {
 public:
  RelaxedTrainer(World& world, uint32_t index, const RelaxedJob& job, RelaxedResult& result)
      : Trainer(world, index), job_(job), result_(result) {
    OwnedRows& rows = read_.emplace_back();
    rows.ids.resize(kCounters + 1);
    std::iota(rows.ids.begin(), rows.ids.end(), 0);
    std::sort(rows.ids.begin(), rows.ids.end(), InSavedOrder);
    rows.values.resize(rows.ids.size());
  }

 private:
  StoreContents Contents() override {
    v1::Program program;
    program.add_parameters()->add_shape(kCounters);
    program.add_tables()->set_width(1);
    return {*Transpile(program, {.pservers = job_.pservers, .block_bytes = 96, .relaxed = true}),
            {counters_.data()}};
  }

  void OnVersion(uint64_t, bool) override {
    complete_ = session_->totals().complete_steps();
    for (const v1::StepReport& report : session_->totals().reports()) {
      reported_samples_ += report.samples();
      result_.reported_staleness = std::max(result_.reported_staleness, report.staleness());
    }
    Soon(std::exchange(next_, [this] { TakePart(); }));
  }

  void TakePart(std::optional<uint64_t> returned = {}) {
    if (!job_.claims) return Begin(turn_++ * job_.trainers + index_);
    Question question;
    question.body.mutable_claim()->set_turn(++turn_);
    if (returned) question.body.mutable_claim()->set_returned(*returned);
    Ask(question, [this](const Answer& answer) { Begin(answer.body.part()); });
  }

  void Begin(uint64_t part) {
    const uint64_t step = part / job_.trainers + 1;
    if (step > job_.steps && index_ != 0) return Apply(session_->Finish(now()));
    const bool last = step > job_.steps;
    const uint64_t needed = last ? job_.steps : StepsNeededFor(step, job_.staleness);
    const auto read = [=, this] {
      ReadRows(QueriesInto(read_), true, [=, this] { last ? Conclude() : Compute(part); });
    };
    if (complete_ >= needed) return read();
    next_ = [=, this] { complete_ >= needed ? read() : TakePart(part); };
    v1::Commit refresh;
    refresh.set_refresh(needed);
    Apply(session_->Commit(now(), refresh));
  }

  float RowOf(uint64_t id) const {
    const RawVector<uint64_t>& ids = read_[0].ids;
    return read_[0].values[std::find(ids.begin(), ids.end(), id) - ids.begin()];
  }

  // Exact as long as no counter is used twice.
  uint64_t StepsSeen() const {
    uint64_t first_missing = UINT64_MAX;
    for (uint64_t i = 0; i < kCounters; ++i) {
      first_missing = std::min<uint64_t>(
          first_missing, uint64_t(std::min(counters_[i], RowOf(i))) * kCounters + i);
    }
    return first_missing / job_.trainers;
  }

  void Compute(uint64_t part) {
    const uint64_t before = part / job_.trainers;
    world_.Expect(StepsSeen() >= complete_, "the weights lack a step that was said to be complete");
    result_.furthest_ahead =
        std::max(result_.furthest_ahead, before - std::min(before, StepsSeen()));
    ++result_.parts[index_];
    v1::Commit commit;
    commit.set_weight(1);
    commit.set_samples(1);
    commit.set_rows(true);
    commit.set_staleness(before - std::min(before, complete_));
    if (job_.claims) commit.set_part(part);
    commit.mutable_hyperparameters()->add_groups()->mutable_sgd()->set_lr(1);
    if (job_.clips) commit.mutable_hyperparameters()->set_clip_norm(1e9);
    std::vector<float>& gradient = gradients_.emplace_back(kCounters);
    gradient[part % kCounters] = -1;
    OwnedRows& rows =
        rows_.emplace_back(OwnedRows{0, {part % kCounters, kCounters}, {-1, -ShareOf(part)}});
    if (!InSavedOrder(rows.ids[0], rows.ids[1])) {
      std::swap(rows.ids[0], rows.ids[1]);
      std::swap(rows.values[0], rows.values[1]);
    }
    const int64_t ms = world_.timeline.Below(index_ + 1 == job_.trainers ? 800 : 20);
    world_.timeline.At(
        world_.timeline.now() + absl::Milliseconds(ms), [this, commit, &gradient, &rows] {
          Soon([this, commit] { Apply(session_->Commit(now(), commit)); });
          Soon([this, &gradient] { Apply(session_->Push(now(), 0, gradient.data())); });
          Soon([this, &rows] { Apply(session_->PushRows(now(), {rows.view()})); });
        });
  }

  void Conclude() {
    const uint64_t parts = job_.steps * job_.trainers;
    std::vector<float> expected(kCounters + 1);
    for (uint64_t part = 0; part < parts; ++part) {
      expected[part % kCounters] += 1;
      expected[kCounters] += ShareOf(part);
    }
    for (uint64_t i = 0; i <= kCounters; ++i) {
      world_.Expect(RowOf(i) == expected[i] && (i == kCounters || counters_[i] == expected[i]),
                    absl::StrCat("counter ", i, " is wrong"));
    }
    result_.concluded = true;
    world_.Expect(reported_samples_ == parts || !job_.troubles.list.empty(),
                  "the reports miss or repeat a part");
    Apply(session_->Finish(now()));
  }

  const RelaxedJob& job_;
  RelaxedResult& result_;
  std::vector<float> counters_ = std::vector<float>(kCounters);
  TableRows read_;
  std::deque<std::vector<float>> gradients_;
  std::deque<OwnedRows> rows_;
  std::function<void()> next_ = [this] { TakePart(); };
  uint64_t turn_ = 0;
  uint64_t complete_ = 0;
  uint64_t reported_samples_ = 0;
};

}  // namespace

RelaxedResult SimulateRelaxed(const RelaxedJob& job, uint64_t seed, const Faults& faults) {
  World world{Timeline(seed), faults, job.trainers};
  RelaxedResult result{.parts = std::vector<uint64_t>(job.trainers)};
  world.rejoins = job.claims;
  const auto new_trainer = [&](uint32_t index) {
    return std::make_unique<RelaxedTrainer>(world, index, job, result);
  };
  static_cast<Result&>(result) =
      RunJob(world, job.pservers, new_trainer, (40 + job.steps) * kTimeout, job.troubles);
  return result;
}

}  // namespace gradwire::simulation
