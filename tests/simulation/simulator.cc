#include "tests/simulation/simulator.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "tests/simulation/sync_program.h"

namespace gradwire::simulation {
namespace {

// What outlasts the trainers' processes.
struct Record {
  SyncResult result;
  std::set<uint32_t> begun;
  // The last step that the lead has seen, and the last that it has known to be in a checkpoint.
  uint64_t seen = 0;
  uint64_t published = 0;
};

class SyncTrainer : public Trainer {
 public:
  SyncTrainer(World& world, uint32_t index, const Scenario& scenario, bool is_script,
              Record& record)
      : Trainer(world, index),
        program_(scenario, index, is_script,
                 {world.timeline, std::bind_front(&SyncTrainer::Expect, this),
                  std::bind_front(&SyncTrainer::Pause, this),
                  std::bind_front(&SyncTrainer::OnVersion, this)}),
        record_(record),
        published_at_boot_(record.published) {}

 private:
  Worker::Setup Describe() override { return program_.Describe(cluster.rank() == 0); }

  absl::Status Train(Worker& worker) override {
    own_worker_ = &worker;
    GW_RETURN_IF_ERROR(program_.Train(worker));
    if (running()) {
      record_.result.reached_the_end |= worker.leads();
      for (const auto [steps, hash] : worker.checkpointer().TakeHashes())
        record_.result.hashes[steps].insert(hash);
      record_.result.last_steps.insert(worker.counts().steps);
      NotePublished();
    }
    return worker.Finish();
  }

  void OnLine(const std::string& line) override {
    const bool damaged = absl::StrContains(line, "is damaged");
    // A process that was frozen while it read may find that newer ones have replaced the files.
    Expect(!damaged || world_.has_damage || record_.published > published_at_boot_, line);
    record_.result.damages += damaged;
    record_.result.resyncs += index_ == 0 && absl::StrContains(line, "has caught up");
  }

  void Expect(bool condition, const std::string& otherwise) {
    world_.Expect(condition || !running(), otherwise);
  }

  void Pause() {
    if (world_.timeline.Chance(0.5)) Sleep(world_.timeline.Delay());
    if (superseded && world_.options.replicas == 1) program_.SpoilGradients();
  }

  void NotePublished() {
    record_.published =
        std::max(record_.published, own_worker_->checkpointer().published().value_or(0));
  }

  void OnVersion(uint64_t step, bool first) {
    if (!running()) return;
    world_.Trace("trainer", index_, absl::StrCat(first ? "begins at " : "has ", step));
    SyncResult& result = record_.result;
    if (first && record_.begun.insert(index_).second)
      result.began = world_.timeline.now() - absl::Time();
    if (!own_worker_->leads()) return;
    if (const auto origin = own_worker_->view().origin(); first) {
      result.rollbacks += step < record_.seen && !result.reached_the_end;
      result.restores += origin == wire::ClusterView::ORIGIN_CHECKPOINT && !result.reached_the_end;
      Expect(origin == wire::ClusterView::ORIGIN_LIVE || step >= published_at_boot_ ||
                 world_.has_damage,
             "a checkpoint was lost");
    }
    record_.seen = step;
    NotePublished();
  }

  SyncProgram program_;
  Record& record_;
  const uint64_t published_at_boot_;
  Worker* own_worker_ = nullptr;
};

}  // namespace

SyncResult Simulate(const Scenario& scenario, uint64_t seed, const SyncJob& job) {
  World world{Timeline(seed), job.faults, scenario.sliced ? job.trainers : scenario.trainers};
  if (scenario.sliced) world.options.slices = scenario.trainers;
  world.options.replicas = job.replicas;
  world.options.checkpoint_dir = job.checkpoints ? kFolder : "";
  world.options.checkpoint_every = 2;
  world.VaryStorage(seed);
  Record record;
  const auto new_trainer = [&](uint32_t index) {
    return std::make_unique<SyncTrainer>(world, index, scenario, job.scripts, record);
  };
  SyncResult& result = record.result;
  static_cast<Result&>(result) =
      RunJob(world, scenario.plan.pservers_size(), new_trainer, 40 * kTimeout, job.troubles);
  result.disk_reads = world.disk_reads;
  for (const auto& [path, file] : world.volume.files)
    result.has_increment |= absl::StrContains(path, "changes-");
  if (FakeDisk disk(world.volume);
      job.checkpoints && result.reached_the_end && result.deviation.empty()) {
    const absl::StatusOr<uint64_t> step = CheckNewestCheckpoint(scenario, {disk, kFolder});
    if (step.ok()) result.last_checkpoint = *step;
    result.deviation = std::string(step.status().message());
  }
  return result;
}

}  // namespace gradwire::simulation
