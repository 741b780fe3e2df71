#include "tests/simulation/simulator.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"

namespace gradwire::simulation {
namespace {

// What outlasts trainer 0's processes.
struct Record {
  SyncResult result;
  std::set<uint32_t> begun;
  uint64_t seen = 0;
  uint64_t published = 0;
};

class SyncTrainer : public Trainer {
 public:
  SyncTrainer(World& world, uint32_t index, const Scenario& scenario, Record& record)
      : Trainer(world, index),
        scenario_(scenario),
        record_(record),
        weights_(scenario.StartingValues(index)),
        published_at_boot_(record.published) {}

 private:
  StoreContents Contents() override {
    return {scenario_.plan, Pointers(weights_), Views(scenario_.starting_rows)};
  }

  void OnNote(const std::string& note) override {
    // A trainer that was frozen while it read may find that newer ones have replaced the files.
    world_.Expect(!absl::StrContains(note, "damaged") || record_.published > published_at_boot_,
                  note);
    record_.result.revivals += index_ == 0 && absl::StrContains(note, "caught up");
  }

  void NoteProgress(uint64_t step, bool first) {
    const v1::Started& start = session_->round().started;
    if (first) {
      record_.result.rollbacks += step < record_.seen && !record_.result.reached_the_end;
      record_.result.restores += start.checkpoint() != 0;
      const bool loaded = start.initial() || start.checkpoint() != 0;
      world_.Expect(!loaded || step >= published_at_boot_, "a checkpoint was lost");
    }
    record_.seen = step;
  }

  void Checkpoint(uint64_t step, const std::function<void()>& then) {
    v1::Question snapshot, await;
    snapshot.set_snapshot(step);
    await.set_await_written(step);
    const auto publish = [this, step](const std::vector<v1::Answer>& answers) {
      const auto files = FilesOf(answers).value_or(std::vector<v1::CheckpointFile>());
      v1::Manifest manifest =
          origins_->ManifestOf(scenario_.plan, {step, session_->round().generation});
      manifest.mutable_shards()->Add(files.begin(), files.end());
      if (!files.empty() && origins_->Publish(manifest, id_).ok() && running())
        record_.published = std::max(record_.published, step);
      writing_ = false;
    };
    writing_ = true;
    AskAll(snapshot, [=, this](const std::vector<v1::Answer>&) {
      AskAll(await, publish);
      then();
    });
  }

  void OnVersion(uint64_t step, bool first) override {
    const v1::StepTotals &totals = session_->totals(), &expected = scenario_.totals[step];
    world_.Expect(weights_ == scenario_.versions[step] &&
                      (first || (totals.loss_sum() == expected.loss_sum() &&
                                 totals.samples() == expected.samples())),
                  absl::StrCat("trainer ", index_, " after step ", step));
    if (first && record_.begun.insert(index_).second)
      record_.result.began = world_.timeline.now() - absl::Time();
    if (index_ == 0) NoteProgress(step, first);
    // Whoever still reads the last step's gradients gets poison.
    for (Tensors& used : lent_) {
      for (std::vector<float>& values : used) std::fill(values.begin(), values.end(), NAN);
    }
    for (TableRows& used : lent_rows_) {
      for (OwnedRows& rows : used) std::fill(rows.values.begin(), rows.values.end(), NAN);
    }
    if (index_ != 0 || !world_.checkpoints || first || writing_ || step % 2 == 0) return GoOn(step);
    Checkpoint(step, [this, step] { GoOn(step); });
  }

  void GoOn(uint64_t step) {
    read_ = scenario_.RowsRead(index_, step + 1);
    ReadRows(QueriesInto(read_), step < scenario_.steps, [this, step] {
      world_.Expect(SameValues(read_, scenario_.RowsRead(index_, step + 1)),
                    absl::StrCat("the rows of trainer ", index_, " after step ", step));
      record_.result.reached_the_end |= index_ == 0 && step == scenario_.steps;
      if (step == scenario_.steps) return Apply(session_->Finish(now()));
      PlanStep(step + 1);
      DoNext();
    });
  }

  // The pushes in any order with the commit among them, after some that are replaced or withdrawn.
  // Some come in two parts, as from a GPU.
  void PlanStep(uint64_t step) {
    const Tensors& gradients = lent_.emplace_back(scenario_.Gradients(index_, step, weights_));
    const Tensors& drafts = lent_.emplace_back(scenario_.StartingValues(index_));
    const auto push = [this](size_t tensor, const Tensors& from, size_t ready = SIZE_MAX) {
      return [=, this, &from] { return session_->Push(now(), tensor, from[tensor].data(), ready); };
    };
    to_do_ = {[=, this] { return session_->Commit(now(), scenario_.CommitOf(index_, step)); }};
    std::vector<Action> early;
    for (size_t t = 0; t < weights_.size(); ++t) {
      const bool drafted = world_.timeline.Chance(0.2);
      if (drafted) early.push_back(push(t, drafts));
      if (scenario_.IsAbsent(index_, step, t)) continue;
      if (drafted) {
        early.push_back(push(t, gradients));
      } else {
        const size_t place = world_.timeline.Below(to_do_.size() + 1);
        to_do_.insert(to_do_.begin() + place, push(t, gradients));
        if (gradients[t].empty() || !world_.timeline.Chance(0.3)) continue;
        const size_t ready = world_.timeline.Below(gradients[t].size());
        to_do_.insert(to_do_.begin() + world_.timeline.Below(place + 1), push(t, gradients, ready));
      }
    }
    if (scenario_.CommitOf(index_, step).rows()) {
      const std::vector<Rows> rows =
          Views(lent_rows_.emplace_back(scenario_.RowGradients(index_, step)));
      to_do_.insert(to_do_.begin() + world_.timeline.Below(to_do_.size() + 1),
                    [this, rows] { return session_->PushRows(now(), rows); });
    }
    to_do_.insert(to_do_.begin(), early.begin(), early.end());
  }

  void DoNext() {
    if (superseded && world_.replicas == 1) {
      for (std::vector<float>& values : lent_[lent_.size() - 2])
        std::fill(values.begin(), values.end(), 1e3);
    }
    const Action action = std::move(to_do_.front());
    to_do_.pop_front();
    if (!to_do_.empty()) Soon([this] { DoNext(); });
    Apply(action());
  }

  using Action = std::function<Session::Effects()>;

  const Scenario& scenario_;
  Record& record_;
  Tensors weights_;
  const uint64_t published_at_boot_;
  bool writing_ = false;
  TableRows read_;
  std::deque<Tensors> lent_;
  std::deque<TableRows> lent_rows_;
  std::deque<Action> to_do_;
};

}  // namespace

SyncResult Simulate(const Scenario& scenario, uint64_t seed, const SyncJob& job) {
  World world{Timeline(seed), job.faults, scenario.trainers, job.replicas, job.checkpoints};
  Record record;
  const auto new_trainer = [&](uint32_t index) {
    return std::make_unique<SyncTrainer>(world, index, scenario, record);
  };
  const Result result =
      RunJob(world, scenario.plan.pservers_size(), new_trainer, 40 * kTimeout, job.troubles);
  static_cast<Result&>(record.result) = result;
  return record.result;
}

}  // namespace gradwire::simulation
