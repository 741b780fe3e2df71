#include "tests/simulation/relaxed.h"

#include <algorithm>
#include <numeric>

#include "common/checkpoint/trainer_files.h"
#include "common/plan/transpiler.h"
#include "tests/simulation/scenario.h"
#include "tests/simulation/script_state.h"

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
  Worker::Setup Describe() override {
    v1::Program program;
    program.add_parameters()->add_shape(kCounters);
    program.add_tables()->set_width(1);
    const v1::Plan plan =
        *Transpile(program, {.pservers = job_.pservers, .block_bytes = 96, .relaxed = true});
    return {.contents = {plan, {counters_.data()}},
            .total_steps = job_.claims ? std::optional(job_.steps) : std::nullopt};
  }

  absl::Status Train(Worker& worker) override {
    worker.Listen({.on_totals = [this](const wire::StepTotals& totals) {
      for (const wire::StepReport& report : totals.reports()) {
        reported_samples_ += report.samples();
        result_.reported_staleness = std::max(result_.reported_staleness, report.staleness());
      }
      return absl::OkStatus();
    }});
    if (!job_.claims && worker.view().has_checkpoint()) {
      GW_ASSIGN_OR_RETURN(const auto state, worker.checkpointer().LoadScript(index_));
      Expect(HoldsSteps(state, job_.StepsOf(index_, worker.view().steps())),
             "the saved state is wrong");
    }
    for (bool goes_on = true; goes_on || worker.has_paused();) {
      if (!std::exchange(goes_on, true)) GW_RETURN_IF_ERROR(worker.Resume());
      GW_ASSIGN_OR_RETURN(const std::optional<Part> part, worker.NextPart());
      Expect(job_.claims || worker.has_ended() == !part, "a script is not told of the stop");
      if (part && part->step <= job_.StepsOf(index_, job_.steps)) {
        GW_ASSIGN_OR_RETURN(const bool begun, worker.BeginStep(*part));
        if (worker.checkpoint_is_due()) GW_RETURN_IF_ERROR(SaveScript(worker));
        if (begun) GW_RETURN_IF_ERROR(Compute(worker, *part));
        continue;
      }
      if (!job_.claims) GW_RETURN_IF_ERROR(SaveScript(worker));
      GW_ASSIGN_OR_RETURN(goes_on, worker.SitOut(wire::ACTIVITY_FINISHED));
    }
    GW_RETURN_IF_ERROR(worker.Conclude());
    if (worker.leads()) GW_RETURN_IF_ERROR(CheckCounters(worker));
    return worker.Finish();
  }

  absl::Status SaveScript(Worker& worker) const {
    return SaveSteps(worker, job_.StepsOf(index_, worker.counts().steps));
  }

  void Expect(bool condition, const std::string& otherwise) {
    world_.Expect(condition || !running(), otherwise);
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
    return first_missing / job_.parts();
  }

  absl::Status Compute(Worker& worker, const Part& part) {
    GW_RETURN_IF_ERROR(worker.store().ReadRows(QueriesInto(read_), true));
    const uint64_t before = part.step - 1;
    Expect(job_.early_trainer || StepsSeen() >= worker.counts().complete_steps,
           "the weights lack a step that was said to be complete");
    result_.furthest_ahead =
        std::max(result_.furthest_ahead, before - std::min(before, StepsSeen()));
    ++result_.parts[index_];
    wire::Commit commit;
    commit.set_weight(1);
    commit.set_samples(1);
    commit.set_rows(true);
    commit.mutable_hyperparameters()->add_groups()->mutable_sgd()->set_lr(1);
    if (job_.clips) commit.mutable_hyperparameters()->set_clip_norm(1e9);
    std::vector<float>& gradient = gradients_.emplace_back(kCounters);
    gradient[part.index % kCounters] = -1;
    OwnedRows& rows = rows_.emplace_back(
        OwnedRows{0, {part.index % kCounters, kCounters}, {-1, -ShareOf(part.index)}});
    if (!InSavedOrder(rows.ids[0], rows.ids[1])) {
      std::swap(rows.ids[0], rows.ids[1]);
      std::swap(rows.values[0], rows.values[1]);
    }
    Timeline& dice = world_.timeline;
    Sleep(absl::Milliseconds(dice.Below(index_ + 1 == job_.trainers ? 800 : 20)));
    for (uint64_t first = dice.Below(3), call = first; call < first + 3; ++call) {
      if (call % 3 == 0) GW_RETURN_IF_ERROR(worker.Commit(commit));
      if (call % 3 == 1) worker.Push(0, gradient.data());
      if (call % 3 == 2) worker.PushRows({rows.view()});
    }
    return worker.EndStep();
  }

  absl::Status CheckCounters(Worker& worker) {
    GW_RETURN_IF_ERROR(worker.store().ReadRows(QueriesInto(read_), true));
    const uint64_t steps =
        job_.claims ? std::min(job_.steps, worker.counts().last_step) : worker.counts().steps;
    const uint64_t parts = steps * job_.parts();
    std::vector<float> expected(kCounters + 1);
    for (uint64_t part = 0; part < parts; ++part) {
      if (part / job_.parts() >= job_.StepsOf(part % job_.parts(), steps)) continue;
      expected[part % kCounters] += 1;
      expected[kCounters] += ShareOf(part);
    }
    for (uint64_t i = 0; i <= kCounters; ++i) {
      Expect(RowOf(i) == expected[i] && (i == kCounters || counters_[i] == expected[i]),
             absl::StrCat("counter ", i, " is wrong"));
    }
    if (running()) result_.concluded = steps;
    Expect(reported_samples_ == parts || !job_.troubles.list.empty(),
           "the reports miss or repeat a part");
    return absl::OkStatus();
  }

  const RelaxedJob& job_;
  RelaxedResult& result_;
  std::vector<float> counters_ = std::vector<float>(kCounters);
  TableRows read_;
  std::deque<std::vector<float>> gradients_;
  std::deque<OwnedRows> rows_;
  uint64_t reported_samples_ = 0;
};

// An error unless the newest checkpoint is of these steps, and has every script's state.
absl::Status CheckLastScriptStates(const RelaxedJob& job, const CheckpointFolder& folder,
                                   uint64_t steps) {
  GW_ASSIGN_OR_RETURN(const std::vector<CheckpointName> names, folder.Published());
  if (names.empty() || names[0].step != steps)
    return absl::InternalError("the last checkpoint is missing");
  GW_ASSIGN_OR_RETURN(const v1::Manifest manifest, folder.ReadManifest(IdOf(names[0])));
  for (uint32_t trainer = 0; trainer < job.trainers; ++trainer) {
    GW_ASSIGN_OR_RETURN(const auto state, ReadScriptState(folder, manifest, trainer));
    if (!HoldsSteps(state, job.StepsOf(trainer, steps)))
      return absl::InternalError(absl::StrCat("the last state of trainer ", trainer, " is wrong"));
  }
  return absl::OkStatus();
}

}  // namespace

RelaxedResult SimulateRelaxed(const RelaxedJob& job, uint64_t seed, const Faults& faults) {
  World world{Timeline(seed), faults, job.trainers};
  RelaxedResult result;
  for (uint32_t id = 0; id < job.trainers; ++id) result.parts[id] = 0;
  world.options.slices = job.slices;
  world.options.mode = job.staleness == UINT64_MAX ? "async" : "ssp";
  world.options.staleness = job.staleness;
  world.options.checkpoint_dir = job.checkpoints ? kFolder : "";
  world.options.checkpoint_every = 3;
  world.VaryStorage(seed);
  const auto new_trainer = [&](uint32_t index) {
    return std::make_unique<RelaxedTrainer>(world, index, job, result);
  };
  static_cast<Result&>(result) =
      RunJob(world, job.pservers, new_trainer, (40 + job.steps) * kTimeout, job.troubles);
  if (FakeDisk disk(world.volume);
      job.checkpoints && !job.claims && result.concluded && result.deviation.empty())
    result.deviation =
        std::string(CheckLastScriptStates(job, {disk, kFolder}, *result.concluded).message());
  return result;
}

}  // namespace gradwire::simulation
