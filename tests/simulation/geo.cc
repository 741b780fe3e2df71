#include "tests/simulation/geo.h"

#include "common/optimizer/host_updater.h"
#include "tests/simulation/script_state.h"

namespace gradwire::simulation {
namespace {

// What outlasts the trainers' processes.
struct Record {
  GeoResult result;
  std::set<uint32_t> begun;
  // By generation: the weights and rows with which the first trainer has ended.
  std::map<uint64_t, std::vector<float>> ends;
};

class GeoTrainer : public Trainer {
 public:
  GeoTrainer(World& world, uint32_t index, const GeoScenario& scenario, Record& record)
      : Trainer(world, index), scenario_(scenario), record_(record) {}

 private:
  // With an even number of steps, scripts take the checkpoints themselves.
  bool takes_checkpoints() const { return scenario_.scripts && scenario_.steps % 2 == 0; }

  Worker::Setup Describe() override {
    weights_ = scenario_.StartingValues(cluster.rank() == 0 ? 0 : index_ + 1);
    return {.contents = {scenario_.plan, Pointers(weights_), Views(scenario_.starting_rows)},
            .total_steps = scenario_.scripts ? std::nullopt : std::optional(scenario_.steps),
            .takes_checkpoints = takes_checkpoints(),
            .updater = NewHostUpdater(1)};
  }

  absl::Status Train(Worker& worker) override {
    Begin(worker);
    if (scenario_.scripts && worker.view().has_checkpoint()) {
      GW_ASSIGN_OR_RETURN(const auto state, worker.checkpointer().LoadScript(index_));
      Expect(HoldsSteps(state, worker.view().steps()), "the saved state", worker.view().steps());
    }
    while (!worker.has_ended() || worker.has_paused()) {
      if (worker.has_paused()) GW_RETURN_IF_ERROR(worker.Resume());
      if (worker.counts().steps >= scenario_.LengthOf(index_)) break;
      GW_RETURN_IF_ERROR(Step(worker));
    }
    for (bool again = true; again;) {
      if (worker.totals().postponed()) GW_RETURN_IF_ERROR(TakeCheckpoint(worker));
      GW_ASSIGN_OR_RETURN(again, worker.SitOut(wire::ACTIVITY_FINISHED));
    }
    if (scenario_.scripts) GW_RETURN_IF_ERROR(SaveSteps(worker, worker.counts().steps));
    GW_RETURN_IF_ERROR(worker.Conclude());
    GW_RETURN_IF_ERROR(End(worker));
    return worker.Finish();
  }

  void Begin(Worker& worker) {
    announced_ = weights_;
    const auto announce = [this](const v1::Block& block) {
      std::copy_n(&weights_[block.tensor()][block.offset()], block.size(),
                  &announced_[block.tensor()][block.offset()]);
    };
    reported_ = worker.view().steps();
    worker.Listen({.on_block = announce, .on_totals = [this](const wire::StepTotals& totals) {
                     Expect(announced_ == weights_, "the announced blocks",
                            totals.complete_steps());
                     for (const wire::StepReport& report : totals.reports()) Check(report);
                     return absl::OkStatus();
                   }});
    if (!running()) return;
    GeoResult& result = record_.result;
    if (record_.begun.insert(index_).second) result.began = world_.timeline.now() - absl::Time();
    result.starts += worker.leads();
    result.restores += worker.leads() && worker.view().has_checkpoint();
  }

  void Check(const wire::StepReport& report) {
    double loss = 0;
    for (uint32_t trainer = 0; trainer < scenario_.trainers; ++trainer)
      loss += report.step() <= scenario_.LengthOf(trainer) ? trainer + report.step() : 0;
    Expect(scenario_.steady || (report.step() == ++reported_ && report.loss_sum() == loss),
           "the loss", report.step());
  }

  absl::Status TakeCheckpoint(Worker& worker) {
    if (!scenario_.scripts || !worker.checkpoint_is_due()) return absl::OkStatus();
    GW_RETURN_IF_ERROR(SaveSteps(worker, worker.counts().steps));
    return takes_checkpoints() ? worker.TakeCheckpoint() : absl::OkStatus();
  }

  // Returns the rows that a step uses, and checks the trainer's model against `expected`.
  absl::StatusOr<TableRows> Read(Worker& worker, uint64_t step,
                                 const GeoScenario::Model& expected) {
    const TableRows wanted = scenario_.RowsRead(index_, step, expected.tables);
    TableRows rows = wanted;
    GW_RETURN_IF_ERROR(worker.store().ReadRows(QueriesInto(rows), true));
    Expect(scenario_.steady || weights_ == expected.weights, "the weights", step - 1);
    Expect(scenario_.steady || SameValues(rows, wanted), "the rows", step - 1);
    return rows;
  }

  absl::Status Step(Worker& worker) {
    const uint64_t step = worker.counts().steps + 1;
    GW_RETURN_IF_ERROR(worker.BeginStep(worker.PartAt(step - 1)).status());
    GW_ASSIGN_OR_RETURN(TableRows rows,
                        Read(worker, step, scenario_.own[scenario_.steady ? 0 : index_][step - 1]));
    rows = scenario_.RowGradients(index_, std::move(rows));
    const Tensors gradients = scenario_.Gradients(index_, step, weights_);
    if (scenario_.steady || world_.timeline.Chance(0.5)) Sleep(world_.timeline.Delay());
    for (size_t t = 0; t < gradients.size(); ++t) worker.Push(t, gradients[t].data());
    worker.PushRows(Views(rows));
    GW_RETURN_IF_ERROR(TakeCheckpoint(worker));
    GW_RETURN_IF_ERROR(worker.Commit(scenario_.CommitOf(index_, step)));
    return worker.EndStep();
  }

  absl::Status End(Worker& worker) {
    const uint64_t steps = worker.counts().steps;
    if (running()) record_.result.last_steps.insert(steps);
    // A script may have stopped at the very step that would have been its last.
    if (steps < scenario_.steps || (scenario_.scripts && worker.has_ended()))
      return absl::OkStatus();
    GW_ASSIGN_OR_RETURN(const TableRows tables, Read(worker, steps + 1, scenario_.result));
    Expect(scenario_.steady || reported_ == steps, "the reports", steps);
    std::vector<float> values;
    for (const std::vector<float>& tensor : weights_)
      values.insert(values.end(), tensor.begin(), tensor.end());
    for (const OwnedRows& rows : tables)
      values.insert(values.end(), rows.values.begin(), rows.values.end());
    if (!running()) return absl::OkStatus();
    Expect(record_.ends.emplace(worker.view().generation(), values).first->second == values,
           "the last values", steps);
    if (worker.leads()) record_.result.values = values;
    return absl::OkStatus();
  }

  void Expect(bool condition, absl::string_view what, uint64_t step) {
    world_.Expect(condition || !running(),
                  absl::StrCat(what, " of trainer ", index_, " after step ", step));
  }

  const GeoScenario& scenario_;
  Record& record_;
  Tensors weights_;
  // The weights as far as the Worker has announced their blocks.
  Tensors announced_;
  uint64_t reported_ = 0;
};

}  // namespace

GeoResult SimulateGeo(const GeoScenario& scenario, uint64_t seed, const GeoJob& job) {
  World world{Timeline(seed), job.faults, scenario.trainers, scenario.options};
  world.faults.payloads_are_copied = true;
  world.options.replicas = job.replicas;
  world.options.checkpoint_dir = job.checkpoints ? kFolder : "";
  world.options.checkpoint_every = 3;
  world.volume = job.volume;
  world.VaryStorage(seed);
  Record record;
  const auto new_trainer = [&](uint32_t index) {
    return std::make_unique<GeoTrainer>(world, index, scenario, record);
  };
  static_cast<Result&>(record.result) =
      RunJob(world, scenario.plan.pservers_size(), new_trainer, 40 * kTimeout, job.troubles);
  record.result.volume = world.volume;
  return record.result;
}

}  // namespace gradwire::simulation
