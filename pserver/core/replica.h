#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "pserver/core/effects.h"
#include "pserver/core/post_box.h"
#include "pserver/core/row_history.h"
#include "pserver/core/step_aggregator.h"
#include "pserver/core/work_queue.h"

namespace gradwire::pserver {

// One copy of a partition, and the steps that are open on it. It takes the contributions that a
// StepAggregator has collected through the norm and the update, and sends the new values. It knows
// trainers by rank, and nothing of streams or time.
//
// A call that returns an error was given a malformed message, and has changed nothing. Whatever has
// been seen before, or belongs to an earlier step, is ignored.
class Replica {
 public:
  // `partition` is to be filled with the version of `view`. `outbox` must outlive it.
  Replica(std::shared_ptr<Partition> partition, const wire::ClusterView& view, bool hands_out_parts,
          Outbox& outbox);

  Partition& partition() { return partition_; }
  const Partition& partition() const { return partition_; }

  // Opens the step after the view's version for every trainer. No trainer may be busy.
  void BeginView(const wire::ClusterView& view);
  // The same for one trainer of a relaxed job, while the others go on.
  void Admit(uint32_t trainer, const wire::ClusterView& view);
  // Fills in the versions that a sync job can go on with.
  void Describe(wire::ReplicaReport& report) const;
  // Returns the partition if it holds exactly this version of a sync job, or these steps of a
  // relaxed one. Otherwise it returns null.
  std::shared_ptr<Partition> PartitionAt(uint64_t version) const;

  // Takes a Push, PushRows, Commit, GlobalNorm or Pull. Returns whether it was a new commit.
  absl::StatusOr<bool> HandleStep(uint32_t trainer, const wire::TrainerMessage& message,
                                  const Payload& payload);
  // Answers a request for rows, state or a part.
  absl::Status HandleRequest(uint32_t trainer, const wire::Request& request,
                             const Payload& payload);
  // The trainer has finished.
  void Leave(uint32_t trainer);
  // The process of a relaxed job's trainer is gone.
  void Lose(uint32_t trainer);
  // Ends the refreshes that may be waiting for a lost trainer's parts.
  void WakeRefreshes() { ReleaseRefreshes(work_queue_.has_lost()); }

  // Whether a block of the trainer's step is being measured or updated, or waits for that, or rows
  // are on their way from the disk for it.
  bool IsBusy(uint32_t trainer) const {
    return CohortOf(trainer).busy > 0 || reading_[trainer] > 0;
  }
  bool IsBusy() const { return IsUpdating() || std::ranges::any_of(reading_, std::identity()); }
  const StepAggregator& open_step(uint32_t trainer) const { return CohortOf(trainer).aggregator; }
  // By trainer: whether another, which has done its part, waits for this one.
  std::vector<bool> Awaited() const;
  // How many of the job's steps are done here.
  uint64_t steps_done() const { return relaxed() ? work_queue_.steps_done() : sync_steps_; }
  bool has_begun_a_step() const { return has_begun_a_step_; }
  // Whether a commit of this view has asked the job to stop.
  bool stop_requested() const { return stop_requested_; }
  // The view's last step, once that is agreed, and whether the job only pauses there.
  std::optional<uint64_t> stop_after() const { return stop_after_; }
  bool pauses() const { return pauses_; }
  // The step of the last checkpoint that a commit of this view has asked for, or 0.
  uint64_t checkpoint_after() const { return checkpoint_after_; }

  absl::Status CheckInvariants() const;

 private:
  // An open step goes through these in order. Only a refresh is held, and only a step that needs
  // the norm measures and awaits it.
  enum Phase { kCollecting, kHeld, kMeasuring, kAwaitingNorm, kUpdating };

  // What a trainer that has missed the end of a step will ask for.
  struct StepResult {
    wire::StepTotals totals;
    std::optional<wire::BlockNorms> norms;
    // In mode geo: the rows that the step has updated.
    RowRuns rows;
    Payload row_values;
  };

  // The trainers that take each step together: all in a sync job, and each alone in a relaxed one.
  struct Cohort {
    struct Block {
      // The cohort's last step that has come to the block.
      uint64_t version = 0;
      // Partition::changes when the cohort was last sent the block.
      uint64_t changes_sent = 0;
      // That step has only announced the block as unchanged. A Pull must do the same, since the
      // trainer's copy may hold values that it has yet to assign.
      bool unchanged = false;
      // The lowest-numbered trainer that has written its weights since the last step.
      uint32_t writer = UINT32_MAX;
    };
    // The open step's progress. The counts are of blocks, with all the tables as one more.
    struct Progress {
      Phase phase = kCollecting;
      wire::BlockNorms norms;
      size_t measured = 0;
      std::optional<double> global_norm;
      size_t updated = 0;
      std::optional<std::vector<MergedRows>> merged_rows;
      StepResult result;
    };

    uint32_t first_trainer() const { return aggregator.shares()[0].rank; }

    StepAggregator aggregator;
    std::vector<Block> blocks;
    // How many of its blocks have a task, or wait for one, with all the tables as one more.
    size_t busy = 0;
    Progress open;
    StepResult previous;
  };

  // What a sync job keeps of a block so that its last step can be served again.
  struct BlockHistory {
    // The last step that has changed the block, and its weights before that.
    uint64_t step = 0;
    Floats weights_before;
  };

  bool relaxed() const { return program_.relaxed(); }
  bool IsUpdating() const { return std::ranges::any_of(cohorts_, &Cohort::busy); }
  // The number of blocks, with all the tables as one more.
  size_t units() const { return partition_.block_count() + !program_.tables().empty(); }
  Cohort& CohortOf(uint32_t trainer) { return cohorts_[relaxed() ? trainer : 0]; }
  const Cohort& CohortOf(uint32_t trainer) const { return cohorts_[relaxed() ? trainer : 0]; }
  Cohort NewCohort(const wire::ClusterView& view, uint32_t first_trainer) const;

  absl::StatusOr<bool> HandleCommit(Cohort& cohort, uint32_t share, const wire::Commit& commit);
  absl::Status HandlePull(uint32_t trainer, uint64_t step, const wire::Pull& pull);
  // These two answer the request, at once or when the disk has given the rows.
  absl::Status ReadRows(uint32_t trainer, const wire::Request& request, const Payload& payload);
  absl::Status ReadState(uint32_t trainer, const wire::Request& request);
  // Has a task call `read`, and then calls `answer`. An error of either fails the job.
  void ReadFromDisk(uint32_t trainer, std::function<absl::Status()> read,
                    std::function<absl::Status()> answer);
  absl::StatusOr<Payload> ReadGradient(uint32_t block_id) const;
  absl::Status WriteState(uint32_t trainer, const v1::StatePage& page, const Payload& payload);

  // The step that errors name: the job's in a sync job, where not every round is a step.
  uint64_t NamedStep(const Cohort& cohort) const;
  // Makes `step` the view's last, if a commit has asked for a stop, or for a pause that
  // `may_pause`.
  void AgreeOnLastStep(uint64_t step, bool may_pause);
  // Makes `step` that of a checkpoint, if a commit has asked for one.
  void AgreeOnCheckpoint(uint64_t step);
  // Starts on a step that every share has committed.
  void BeginStep(Cohort& cohort);
  // Begins the held steps that have what they wait for, or with `all` every one.
  void ReleaseRefreshes(bool all = false);
  // Starts on those of the blocks that have become complete, and on the rows if they have.
  void Advance(Cohort& cohort, const std::vector<size_t>& blocks);
  // Moves the step to its next phase or ends it, if that is due.
  void Conclude(Cohort& cohort);

  // Whether the cohort's step has yet to be applied to a block, or to the tables as one more.
  bool IsDue(const Cohort& cohort, size_t unit);
  void QueueUpdates(Cohort& cohort, std::vector<size_t> blocks);
  // Makes tasks that measure or update the blocks, whichever the step's phase calls for.
  void Schedule(Cohort& cohort, const std::vector<size_t>& blocks);
  void TaskDone(Cohort& cohort, std::vector<BlockUpdate>& updates);
  void EndUpdate(Cohort& cohort, BlockUpdate& update);
  // Updates the tables, at once or when the disk has given the rows.
  void UpdateRows(Cohort& cohort);
  void ApplyRows(Cohort& cohort);

  // The trainer that gets a cohort's messages, or nothing if all do.
  std::optional<uint32_t> AudienceOf(const Cohort& cohort) const;
  // The Values message at the end of the outbox, which is added unless there is one that takes
  // more. `changes` is as in that message.
  Outbox::Message& OpenValues(std::optional<uint32_t> to, uint64_t step, size_t full = SIZE_MAX,
                              std::optional<bool> changes = std::nullopt);
  // Sends the block as the cohort's last step has left it, or says that it is unchanged. If there
  // is a `change`, that turns the version before into this one.
  void SendBlock(std::optional<uint32_t> to, const Cohort& cohort, size_t block,
                 std::optional<Payload::Chunk> change = std::nullopt);
  void SendTotals(std::optional<uint32_t> to, uint64_t step, const StepResult& result);
  void SendNorms(std::optional<uint32_t> to, uint64_t step, const wire::BlockNorms& norms);

  const std::shared_ptr<Partition> shared_partition_;
  Partition& partition_ = *shared_partition_;
  const v1::PserverProgram& program_ = partition_.program();
  Outbox& outbox_;
  // The position of each block.
  std::vector<size_t> all_blocks_;
  std::deque<Cohort> cohorts_;
  // By block: the cohorts that have an update for it. The first one's is under way.
  std::vector<std::vector<Cohort*>> update_queues_;
  // By trainer: the id of its last request that has written state.
  std::vector<std::optional<uint64_t>> last_writes_;
  // By trainer: how many of its requests wait for the disk.
  std::vector<uint32_t> reading_;
  bool has_begun_a_step_ = false;
  bool stop_requested_ = false;
  bool pause_requested_ = false;
  std::optional<uint64_t> stop_after_;
  bool pauses_ = false;
  bool checkpoint_requested_ = false;
  uint64_t checkpoint_after_ = 0;

  // A relaxed job's parts. Only the replica of partition 0 hands them out.
  WorkQueue work_queue_;
  const bool hands_out_parts_;

  // A sync job's steps: the rounds that were applied, less those that continued a step.
  uint64_t sync_steps_;
  // The oldest version that a sync job can still be served, the last step that has come to
  // anything, and the last that has come to the tables.
  uint64_t oldest_;
  uint64_t touched_;
  uint64_t rows_step_ = 0;
  std::vector<BlockHistory> history_;
  RowHistory row_history_;
  // By position: the blocks' merged gradients in the job's last step, where a commit has asked.
  std::map<size_t, Floats> kept_gradients_;
  PostBox posts_;
};

}  // namespace gradwire::pserver
