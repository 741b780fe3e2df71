#include "tests/simulation/sync_program.h"

#include <algorithm>
#include <cmath>

#include "common/optimizer/host_updater.h"
#include "tests/simulation/script_state.h"
#include "trainer/client/local_store.h"

namespace gradwire::simulation {
namespace {

// Whether a store has the model's rows after `step`, for the ids that these slices would read.
absl::StatusOr<bool> HasRows(ParameterStore& store, const Scenario& scenario, SliceRun slices,
                             uint64_t step) {
  const TableRows expected = scenario.RowsRead(slices.first, step + 1, slices.count);
  TableRows read = expected;
  GW_RETURN_IF_ERROR(store.ReadRows(QueriesInto(read), step < scenario.steps));
  return SameValues(read, expected);
}

}  // namespace

SyncProgram::SyncProgram(const Scenario& scenario, uint32_t trainer, bool is_script, Hooks hooks)
    : scenario_(scenario), trainer_(trainer), is_script_(is_script), hooks_(std::move(hooks)) {}

Worker::Setup SyncProgram::Describe(bool leads) {
  weights_ = scenario_.StartingValues(leads ? 0 : trainer_ + 1);
  return {.contents = {scenario_.plan, Pointers(weights_), Views(scenario_.starting_rows)},
          .total_steps = is_script_ ? std::nullopt : std::optional(scenario_.steps),
          .takes_checkpoints = is_script_ && scenario_.ScriptsTakeCheckpoints()};
}

void SyncProgram::Expect(bool condition, absl::string_view what, uint64_t step) const {
  hooks_.expect(condition, absl::StrCat(what, " of trainer ", trainer_, " after step ", step));
}

void SyncProgram::SpoilGradients() {
  for (Tensors& used : lent_) {
    for (std::vector<float>& values : used) std::ranges::fill(values, 1e3);
  }
}

void SyncProgram::Announce(const v1::Block& block) {
  std::copy_n(&weights_[block.tensor()][block.offset()], block.size(),
              &announced_[block.tensor()][block.offset()]);
}

void SyncProgram::CheckTotals(const wire::StepTotals& totals) const {
  if (!round_) return;
  const uint64_t step = round_->step;
  const wire::StepTotals expected =
      round_->postponed() ? wire::StepTotals() : scenario_.totals[step];
  Expect(totals.postponed() == round_->postponed() &&
             totals.complete_steps() == step - round_->postponed() &&
             totals.loss_sum() == expected.loss_sum() && totals.samples() == expected.samples(),
         "the totals", step);
  // The model adds the squares in another order.
  Expect(totals.has_gradient_norm() == expected.has_gradient_norm() &&
             std::abs(totals.gradient_norm() - expected.gradient_norm()) <=
                 1e-9 * expected.gradient_norm(),
         "the norm", step);
  if (scenario_.sliced) return;
  std::vector<std::string> notes(scenario_.trainers);
  for (uint32_t i = 0; i < scenario_.trainers; ++i) notes[i] = scenario_.NoteOf(i, *round_);
  if (std::ranges::all_of(notes, &std::string::empty)) notes.clear();
  Expect(std::ranges::equal(totals.notes(), notes), "the notes", step);
}

void SyncProgram::CheckVersion(const Worker& worker, bool first) {
  const uint64_t step = worker.counts().steps;
  Expect(first || announced_ == weights_, "the announced blocks", step);
  announced_ = weights_;
  if (!round_ || round_->kind != Round::kFirstHalf) {
    Expect(weights_ == scenario_.Rounded(scenario_.versions[step]), "the weights", step);
    hooks_.on_version(step, first);
  }
  // Whoever still reads the last step's gradients gets poison.
  for (Tensors& used : lent_) {
    for (std::vector<float>& values : used) std::ranges::fill(values, NAN);
  }
  for (TableRows& used : lent_rows_) {
    for (OwnedRows& rows : used) std::ranges::fill(rows.values, NAN);
  }
}

absl::Status SyncProgram::CheckRows(Worker& worker, uint64_t step) {
  GW_ASSIGN_OR_RETURN(const bool same,
                      HasRows(worker.store(), scenario_, worker.PartAt(step).slices, step));
  Expect(same, "the rows", step);
  return absl::OkStatus();
}

absl::Status SyncProgram::SaveScript(Worker& worker, bool last) const {
  if (!is_script_ || !(last || worker.checkpoint_is_due())) return absl::OkStatus();
  return SaveSteps(worker, worker.counts().steps);
}

absl::Status SyncProgram::TakeCheckpoint(Worker& worker) {
  if (!worker.checkpoint_is_due() || !scenario_.ScriptsTakeCheckpoints()) return absl::OkStatus();
  const auto meet = [&worker] {
    wire::Commit meeting;
    meeting.set_meeting(true);
    GW_RETURN_IF_ERROR(worker.Commit(meeting));
    return worker.EndStep();
  };
  GW_RETURN_IF_ERROR(meet());
  Expect(worker.checkpoint_is_due(), "the due checkpoint", worker.counts().steps);
  GW_RETURN_IF_ERROR(SaveScript(worker));
  GW_RETURN_IF_ERROR(worker.TakeCheckpoint());
  return meet();
}

absl::Status SyncProgram::PlayRound(Worker& worker, const Tensors& weights) {
  if (!scenario_.ScriptsTakeCheckpoints()) GW_RETURN_IF_ERROR(SaveScript(worker));
  const wire::Commit commit = scenario_.CommitOf(trainer_, *round_);
  if (is_script_ && scenario_.Rests(trainer_, round_->step) && !commit.meeting()) {
    GW_ASSIGN_OR_RETURN(const bool again, worker.SitOut(wire::ACTIVITY_FINISHED, commit.note()));
    Expect(again, "the sitting out", round_->step);
    return absl::OkStatus();
  }
  for (const auto& call :
       scenario_.sliced ? PlanShares(worker, weights) : PlanCalls(worker, commit, weights)) {
    GW_RETURN_IF_ERROR(call());
    hooks_.pause();
  }
  // A forward pass that overlaps the step takes the blocks as they come.
  for (bool open = true; open && hooks_.dice.Chance(0.5);) {
    GW_ASSIGN_OR_RETURN(open,
                        worker.store().AwaitBlocks(std::bind_front(&SyncProgram::Announce, this)));
  }
  return worker.EndStep();
}

absl::Status SyncProgram::TrainStep(Worker& worker, const Part& part) {
  GW_RETURN_IF_ERROR(worker.BeginStep(part).status());
  GW_RETURN_IF_ERROR(CheckRows(worker, part.step - 1));
  GW_RETURN_IF_ERROR(TakeCheckpoint(worker));
  if (scenario_.Prefetches() && part.step < scenario_.steps) {
    TableRows next = scenario_.RowsRead(part.slices.first, part.step + 1, part.slices.count);
    GW_RETURN_IF_ERROR(worker.store().PrefetchRows(QueriesInto(next)));
  }
  const Tensors weights = weights_;
  for (const Round& round :
       is_script_ ? scenario_.RoundsOfScript(part.step) : std::vector{Round{part.step}}) {
    round_ = round;
    GW_RETURN_IF_ERROR(PlayRound(worker, weights));
  }
  round_.reset();
  return absl::OkStatus();
}

absl::Status SyncProgram::Train(Worker& worker) {
  worker.Listen({.on_block = std::bind_front(&SyncProgram::Announce, this),
                 .on_totals = [&](const wire::StepTotals& totals) {
                   CheckTotals(totals);
                   CheckVersion(worker, false);
                   return absl::OkStatus();
                 }});
  CheckVersion(worker, true);
  Expect(!is_script_ || worker.view().has_checkpoint() || worker.view().version() == 0,
         "the start with no saved state", worker.view().steps());
  if (is_script_ && worker.view().origin() == wire::ClusterView::ORIGIN_CHECKPOINT) {
    GW_ASSIGN_OR_RETURN(const auto state, worker.checkpointer().LoadScript(trainer_));
    Expect(HoldsSteps(state, worker.view().steps()), "the saved state", worker.view().steps());
  }

  while (!worker.has_ended() || worker.has_paused()) {
    if (worker.has_paused()) GW_RETURN_IF_ERROR(worker.Resume());
    GW_ASSIGN_OR_RETURN(const std::optional<Part> part, worker.NextPart());
    if (!part || part->step > scenario_.steps) break;
    GW_RETURN_IF_ERROR(TrainStep(worker, *part));
  }
  for (bool again = true; again;) {
    GW_RETURN_IF_ERROR(SaveScript(worker));
    GW_ASSIGN_OR_RETURN(again, worker.SitOut(wire::ACTIVITY_FINISHED));
  }

  GW_RETURN_IF_ERROR(SaveScript(worker, true));
  GW_RETURN_IF_ERROR(worker.Conclude());
  const uint64_t last = worker.counts().steps;
  GW_RETURN_IF_ERROR(CheckRows(worker, last));
  if (worker.leads()) GW_RETURN_IF_ERROR(worker.checkpointer().HashLastState(last));
  GW_RETURN_IF_ERROR(worker.FetchExactWeights());
  Expect(weights_ == scenario_.versions[last], "the exact weights", last);
  return absl::OkStatus();
}

std::vector<std::function<absl::Status()>> SyncProgram::PlanCalls(Worker& worker,
                                                                  const wire::Commit& commit,
                                                                  const Tensors& weights) {
  const uint64_t step = round_->step;
  Timeline& dice = hooks_.dice;
  const Tensors& gradients = lent_.emplace_back(scenario_.Gradients(trainer_, step, weights));
  const Tensors& drafts = lent_.emplace_back(scenario_.StartingValues(trainer_));
  const auto push = [&](size_t tensor, const Tensors& from, size_t ready = SIZE_MAX) {
    return [=, &worker, &from] {
      worker.Push(tensor, from[tensor].data(), ready);
      return absl::OkStatus();
    };
  };
  std::vector<std::function<absl::Status()>> early,
      calls = {[&worker, commit] { return worker.Commit(commit); }};
  for (size_t t = 0; t < weights_.size(); ++t) {
    const bool drafted = dice.Chance(0.2);
    if (drafted) early.emplace_back(push(t, drafts));
    if (commit.meeting() || std::ranges::count(commit.absent(), t) > 0) continue;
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
  if (commit.rows() && !commit.meeting()) {
    const auto rows = Views(lent_rows_.emplace_back(scenario_.RowGradients(trainer_, step)));
    calls.insert(calls.begin() + dice.Below(calls.size() + 1), [&worker, rows] {
      worker.PushRows(rows);
      return absl::OkStatus();
    });
  }
  calls.insert(calls.begin(), early.begin(), early.end());
  return calls;
}

std::vector<std::function<absl::Status()>> SyncProgram::PlanShares(Worker& worker,
                                                                   const Tensors& weights) {
  std::vector<std::function<absl::Status()>> calls;
  const auto add = [&](std::function<absl::Status()> call) {
    calls.insert(calls.begin() + hooks_.dice.Below(calls.size() + 1), std::move(call));
  };
  std::vector<wire::Commit> commits;
  for (const SliceRun& slices : worker.SharesOf(worker.PartAt(round_->step - 1))) {
    Scenario::Sum sum = scenario_.SumOf(slices.first, slices.count, round_->step, weights);
    const uint32_t share = commits.size();
    commits.push_back(sum.commit);
    const Tensors& gradients = lent_.emplace_back(std::move(sum.gradients));
    for (size_t t = 0; t < gradients.size(); ++t) {
      if (gradients[t].empty()) continue;
      add([=, &worker, values = gradients[t].data()] {
        worker.Push(t, values, SIZE_MAX, share);
        return absl::OkStatus();
      });
    }
    if (!sum.commit.rows()) continue;
    add([&worker, share, rows = Views(lent_rows_.emplace_back(std::move(sum.rows)))] {
      worker.PushRows(rows, share);
      return absl::OkStatus();
    });
  }
  add([&worker, commits] { return worker.CommitShares(commits); });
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
  GW_ASSIGN_OR_RETURN(const bool same_rows, HasRows(*store, scenario, {0, 1}, view.steps()));
  if (view.has_checkpoint() && same_rows && weights == scenario.versions[view.steps()])
    return view.steps();
  return absl::InternalError(absl::StrCat("the checkpoint of step ", view.steps(), " is wrong"));
}

}  // namespace gradwire::simulation
