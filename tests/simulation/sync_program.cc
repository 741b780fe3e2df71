#include "tests/simulation/sync_program.h"

#include <algorithm>
#include <cmath>

#include "common/optimizer/host_updater.h"
#include "trainer/client/local_store.h"

namespace gradwire::simulation {
namespace {

// Whether a store has the model's rows after `step`, for the ids that this trainer would read.
absl::StatusOr<bool> HasRows(ParameterStore& store, const Scenario& scenario, uint32_t trainer,
                             uint64_t step) {
  TableRows read = scenario.RowsRead(trainer, step + 1);
  GW_RETURN_IF_ERROR(store.ReadRows(QueriesInto(read), step < scenario.steps));
  return SameValues(read, scenario.RowsRead(trainer, step + 1));
}

}  // namespace

SyncProgram::SyncProgram(const Scenario& scenario, uint32_t trainer, bool is_script, Hooks hooks)
    : scenario_(scenario),
      trainer_(trainer),
      is_script_(is_script),
      hooks_(std::move(hooks)),
      weights_(scenario.StartingValues(trainer)) {}

Worker::Setup SyncProgram::Describe() {
  return {.contents = {scenario_.plan, Pointers(weights_), Views(scenario_.starting_rows)},
          .total_steps = is_script_ ? std::nullopt : std::optional(scenario_.steps)};
}

void SyncProgram::Expect(bool condition, absl::string_view what, uint64_t step) const {
  hooks_.expect(condition, absl::StrCat(what, " of trainer ", trainer_, " after step ", step));
}

void SyncProgram::SpoilGradients() {
  for (Tensors& used : lent_) {
    for (std::vector<float>& values : used) std::ranges::fill(values, 1e3);
  }
}

void SyncProgram::CheckVersion(const Worker& worker, bool first) {
  const uint64_t step = worker.counts().steps;
  const wire::StepTotals &totals = worker.totals(), &expected = scenario_.totals[step];
  Expect(weights_ == scenario_.Rounded(scenario_.versions[step]), "the weights", step);
  Expect(first || announced_ == weights_, "the announced blocks", step);
  Expect(first || totals.activity() != wire::ACTIVITY_WORKING ||
             (totals.loss_sum() == expected.loss_sum() && totals.samples() == expected.samples()),
         "the totals", step);
  announced_ = weights_;
  hooks_.on_version(step, first);
  // Whoever still reads the last step's gradients gets poison.
  for (Tensors& used : lent_) {
    for (std::vector<float>& values : used) std::ranges::fill(values, NAN);
  }
  for (TableRows& used : lent_rows_) {
    for (OwnedRows& rows : used) std::ranges::fill(rows.values, NAN);
  }
}

absl::Status SyncProgram::CheckRows(Worker& worker, uint64_t step) {
  GW_ASSIGN_OR_RETURN(const bool same, HasRows(worker.store(), scenario_, trainer_, step));
  Expect(same, "the rows", step);
  return absl::OkStatus();
}

// A script's state is the number of its steps.
absl::Status SyncProgram::SaveScript(Worker& worker, bool last) const {
  if (!is_script_ || !(last || worker.checkpoint_is_due())) return absl::OkStatus();
  return worker.checkpointer().SaveScript(worker.counts().steps,
                                          absl::StrCat(worker.counts().steps));
}

absl::Status SyncProgram::Train(Worker& worker) {
  const auto announce = [this](const v1::Block& block) {
    std::copy_n(&weights_[block.tensor()][block.offset()], block.size(),
                &announced_[block.tensor()][block.offset()]);
  };
  worker.Listen({.on_block = announce, .on_totals = [&](const wire::StepTotals&) {
                   CheckVersion(worker, false);
                   return absl::OkStatus();
                 }});
  CheckVersion(worker, true);
  if (is_script_ && worker.view().origin() == wire::ClusterView::ORIGIN_CHECKPOINT) {
    GW_ASSIGN_OR_RETURN(const auto state, worker.checkpointer().LoadScript(trainer_));
    Expect(state == absl::StrCat(worker.view().steps()), "the saved state", worker.view().steps());
  }

  while (!worker.has_ended()) {
    GW_ASSIGN_OR_RETURN(const std::optional<Part> part, worker.NextPart());
    if (!part || part->step > scenario_.steps ||
        (is_script_ && scenario_.Rests(trainer_, part->step)))
      break;
    GW_RETURN_IF_ERROR(worker.BeginStep(*part).status());
    GW_RETURN_IF_ERROR(CheckRows(worker, part->step - 1));
    GW_RETURN_IF_ERROR(SaveScript(worker));
    for (const auto& call : PlanCalls(worker, part->step)) {
      GW_RETURN_IF_ERROR(call());
      hooks_.pause();
    }
    // A forward pass that overlaps the step takes the blocks as they come.
    for (bool open = true; open && hooks_.dice.Chance(0.5);) {
      GW_ASSIGN_OR_RETURN(open, worker.store().AwaitBlocks(announce));
    }
    GW_RETURN_IF_ERROR(worker.EndStep());
  }
  for (bool again = true; again;) {
    GW_RETURN_IF_ERROR(SaveScript(worker));
    GW_ASSIGN_OR_RETURN(again, worker.SitOut(wire::ACTIVITY_FINISHED));
  }

  GW_RETURN_IF_ERROR(SaveScript(worker, true));
  GW_RETURN_IF_ERROR(worker.Conclude());
  const uint64_t last = worker.counts().steps;
  GW_RETURN_IF_ERROR(CheckRows(worker, last));
  GW_RETURN_IF_ERROR(worker.FetchExactWeights());
  Expect(weights_ == scenario_.versions[last], "the exact weights", last);
  return absl::OkStatus();
}

std::vector<std::function<absl::Status()>> SyncProgram::PlanCalls(Worker& worker, uint64_t step) {
  Timeline& dice = hooks_.dice;
  const Tensors& gradients = lent_.emplace_back(scenario_.Gradients(trainer_, step, weights_));
  const Tensors& drafts = lent_.emplace_back(scenario_.StartingValues(trainer_));
  const auto push = [&](size_t tensor, const Tensors& from, size_t ready = SIZE_MAX) {
    return [=, &worker, &from] {
      worker.Push(tensor, from[tensor].data(), ready);
      return absl::OkStatus();
    };
  };
  const wire::Commit commit = scenario_.CommitOf(trainer_, step);
  std::vector<std::function<absl::Status()>> early,
      calls = {[&worker, commit] { return worker.Commit(commit); }};
  for (size_t t = 0; t < weights_.size(); ++t) {
    const bool drafted = dice.Chance(0.2);
    if (drafted) early.emplace_back(push(t, drafts));
    if (scenario_.IsAbsent(trainer_, step, t)) continue;
    if (drafted) {
      early.emplace_back(push(t, gradients));
      continue;
    }
    const size_t place = dice.Below(calls.size() + 1);
    calls.insert(calls.begin() + place, push(t, gradients));
    if (!dice.Chance(0.3)) continue;
    const size_t ready = dice.Below(gradients[t].size());
    calls.insert(calls.begin() + dice.Below(place + 1), push(t, gradients, ready));
  }
  if (commit.rows()) {
    const auto rows = Views(lent_rows_.emplace_back(scenario_.RowGradients(trainer_, step)));
    calls.insert(calls.begin() + dice.Below(calls.size() + 1), [&worker, rows] {
      worker.PushRows(rows);
      return absl::OkStatus();
    });
  }
  calls.insert(calls.begin(), early.begin(), early.end());
  return calls;
}

absl::StatusOr<uint64_t> CheckNewestCheckpoint(const Scenario& scenario,
                                               const CheckpointFolder& folder) {
  Tensors weights = scenario.StartingValues(1);
  const auto checkpoints = std::make_shared<CheckpointSource>(
      CheckpointSource::Options{.own = folder, .say = [](const std::string&) {}});
  const int64_t block_bytes = std::ranges::max(weights, {}, &std::vector<float>::size).size() + 4;
  const auto store = NewLocalStore(
      {scenario.PlanFor(1, block_bytes), Pointers(weights), {}, checkpoints}, NewHostUpdater(1), 1);
  GW_ASSIGN_OR_RETURN(const wire::ClusterView view, store->Start());
  GW_ASSIGN_OR_RETURN(const bool same_rows, HasRows(*store, scenario, 0, view.steps()));
  if (view.has_checkpoint() && same_rows && weights == scenario.versions[view.steps()])
    return view.steps();
  return absl::InternalError(absl::StrCat("the checkpoint of step ", view.steps(), " is wrong"));
}

}  // namespace gradwire::simulation
