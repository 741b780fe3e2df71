#include "tests/simulation/simulator.h"

#include <algorithm>
#include <cmath>

namespace gradwire::simulation {
namespace {

class SyncTrainer : public Trainer {
 public:
  SyncTrainer(World& world, uint32_t index, std::deque<Pserver>& pservers, const Scenario& scenario)
      : Trainer(world, index, pservers),
        scenario_(scenario),
        weights_(scenario.StartingValues(index)) {}

 private:
  StoreContents Contents() override {
    return {scenario_.plan, Pointers(weights_), Views(scenario_.starting_rows)};
  }

  void OnVersion(uint64_t step) override {
    const std::string where = absl::StrCat("trainer ", index_, " after step ", step);
    const v1::StepTotals &totals = session_->totals(), &expected = scenario_.totals[step];
    world_.Expect(weights_ == scenario_.versions[step] &&
                      totals.loss_sum() == expected.loss_sum() &&
                      totals.samples() == expected.samples(),
                  where);
    // Whoever still reads the last step's gradients gets poison.
    for (Tensors& used : lent_) {
      for (std::vector<float>& values : used) std::fill(values.begin(), values.end(), NAN);
    }
    for (TableRows& used : lent_rows_) {
      for (OwnedRows& rows : used) std::fill(rows.values.begin(), rows.values.end(), NAN);
    }
    read_ = scenario_.RowsRead(index_, step + 1);
    ReadRows(QueriesInto(read_), step < scenario_.steps, [this, step, where] {
      world_.Expect(SameValues(read_, scenario_.RowsRead(index_, step + 1)),
                    "the rows of " + where);
      if (step == scenario_.steps) return Apply(session_->Finish(now()));
      PlanStep(step + 1);
      DoNext();
    });
  }

  // The pushes in any order with the commit among them, after some that are replaced or withdrawn.
  void PlanStep(uint64_t step) {
    const Tensors& gradients = lent_.emplace_back(scenario_.Gradients(index_, step, weights_));
    const Tensors& drafts = lent_.emplace_back(scenario_.StartingValues(index_));
    const auto push = [this](size_t tensor, const Tensors& from) {
      return [this, tensor, &from] { return session_->Push(now(), tensor, from[tensor].data()); };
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
        to_do_.insert(to_do_.begin() + world_.timeline.Below(to_do_.size() + 1),
                      push(t, gradients));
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
    const Action action = std::move(to_do_.front());
    to_do_.pop_front();
    if (!to_do_.empty()) Soon([this] { DoNext(); });
    Apply(action());
  }

  using Action = std::function<Session::Effects()>;

  const Scenario& scenario_;
  Tensors weights_;
  TableRows read_;
  std::deque<Tensors> lent_;
  std::deque<TableRows> lent_rows_;
  std::deque<Action> to_do_;
};

}  // namespace

Result Simulate(const Scenario& scenario, uint64_t seed, const Faults& faults,
                const std::optional<Crash>& crash) {
  World world{Timeline(seed), faults, scenario.trainers};
  const auto new_trainer = [&](uint32_t index, std::deque<Pserver>& pservers) {
    return std::make_unique<SyncTrainer>(world, index, pservers, scenario);
  };
  return RunJob(world, scenario.plan.pservers_size(), new_trainer, 20 * kTimeout, crash);
}

}  // namespace gradwire::simulation
