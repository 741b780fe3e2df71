#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "pserver/core/admission.h"
#include "pserver/core/block_store.h"
#include "pserver/core/lane.h"
#include "pserver/core/progress.h"
#include "pserver/core/row_server.h"
#include "pserver/core/task.h"

namespace gradwire::pserver {

// One pserver's blocks and rows, and the steps that are open on them. It knows trainers by id, and
// nothing of streams or time.
//
// A call that returns an error was given a malformed message, and has changed nothing. Whatever has
// been seen before, or belongs to an earlier step, is ignored.
class Shard {
 public:
  // Its envelope has a step but no generation.
  struct Message {
    v1::PserverMessage header;
    Payload payload;
    // Otherwise it is for every trainer.
    std::optional<uint32_t> to;
    // As in Frame.
    uint32_t turn = 0;
  };

  struct Output {
    std::vector<Message> messages;
    std::vector<Task> tasks;
    // If not OK, the job cannot go on.
    absl::Status failure;
  };

  // An empty one, for a job that has passed CheckJoin, at the version and steps of `start`.
  Shard(const v1::Join& job, const ServerOptions& options, const v1::Started& start);

  absl::Status WriteState(const v1::StatePage& page, const Payload& payload);
  bool HasAllWeights() const { return blocks_.HasAllWeights(); }
  // All that it holds now. As for TableSet::Snapshot.
  PageSource Snapshot();

  // Fills in the versions that a sync job can go on with.
  void Describe(v1::Roll& roll) const;
  bool IsBusy(uint32_t trainer) const { return LaneOf(trainer).busy > 0; }
  // The trainer's lane, which is not busy, opens the step after `version` again.
  void Rewind(uint32_t trainer, uint64_t version);
  // Of a relaxed job: the trainer's process is gone.
  void Lose(uint32_t trainer);
  // Ends the refreshes that may be waiting for a lost trainer's parts.
  void WakeRefreshes() { ReleaseRefreshes(progress_.has_lost()); }
  void AskToStop();

  // These need a shard that has all its weights.
  absl::Status Push(uint32_t trainer, uint64_t step, const v1::Push& push, const Payload& payload);
  absl::Status PushRows(uint32_t trainer, uint64_t step, const v1::PushRows& push,
                        const Payload& payload);
  absl::Status Commit(uint32_t trainer, uint64_t step, const v1::Commit& commit);
  absl::Status SetGlobalNorm(uint32_t trainer, uint64_t step, double sum_of_squares);
  absl::Status Pull(uint32_t trainer, uint64_t step, const v1::Pull& pull);
  absl::Status Answer(uint32_t trainer, const v1::Question& question, const Payload& payload);
  // The trainer has finished.
  void Leave(uint32_t trainer);
  void TaskDone(Task task);

  // What the calls since the last one have brought about.
  Output TakeOutput() { return std::exchange(output_, {}); }

  uint64_t open_step(uint32_t trainer) const { return LaneOf(trainer).open.step; }
  bool HasCommitted(uint32_t trainer) const;
  // By trainer: whether another, which has done its part, waits for this one.
  std::vector<bool> Awaited() const;
  // Of the job.
  uint64_t steps_done() const;
  const RowServer& rows() const { return rows_; }

 private:
  Lane& LaneOf(uint32_t trainer) { return lanes_[program_.relaxed() ? trainer : 0]; }
  const Lane& LaneOf(uint32_t trainer) const { return lanes_[program_.relaxed() ? trainer : 0]; }
  // What a trainer has asked, of those questions whose repeats need care.
  struct Asker {
    std::optional<uint64_t> last_write;
    std::optional<uint64_t> last_read;
    // In a sync job, the rows of that read. If its step is done again, the tables no longer have
    // them.
    Payload rows;
  };

  absl::StatusOr<Payload> ReadState(v1::StatePage& page);
  absl::StatusOr<Payload> ReadForStep(Asker& asker, const v1::Question& question,
                                      const Payload& payload);
  // Whether the lane's step has yet to be applied to a block, or to the tables as one more.
  bool IsDue(const Lane& lane, size_t unit);
  void ClipIfDue(Lane& lane);
  absl::Status Edit(uint32_t trainer, const v1::StatePage& page, const Payload& payload);
  absl::Status CheckCommit(uint32_t trainer, const v1::Commit& commit) const;
  void OnAllCommitted(Lane& lane);
  void ReleaseRefreshes(bool all = false);
  // Seals those of the blocks that have become complete, and starts their next task.
  void Advance(Lane& lane, const std::vector<size_t>& indices);
  void QueueUpdates(Lane& lane, std::vector<size_t> indices);
  void Schedule(Lane& lane, Task::Kind kind, const std::vector<size_t>& indices);
  Task::Item MakeItem(Lane& lane, Task::Kind kind, size_t index);
  absl::Status Blame(const Lane& lane, const Task::Item& item) const;
  // The same for the tables, whose work is done at once.
  void AdvanceRows(Lane& lane);
  void UpdateRows(Lane& lane);
  // Publishes the norms, or ends the step, if that is due.
  void Conclude(Lane& lane);
  // Where a message of this lane goes.
  std::optional<uint32_t> AudienceOf(const Lane& lane) const;
  // The Values message at the end of the output, which is added if need be.
  Message& LastValues(std::optional<uint32_t> to, uint64_t step);
  void SendValues(std::optional<uint32_t> to, uint64_t step, size_t index);
  void SendNorms(std::optional<uint32_t> to, const Lane::Step& step);
  std::vector<size_t> AllIndices() const;
  const v1::TensorSpec& TensorOf(size_t index) const;
  bool has_tables() const { return !program_.tables().empty(); }

  const v1::PserverProgram program_;
  const uint32_t trainers_;
  BlockStore blocks_;
  // By block: the lanes that have an update for it, by their first trainers. The first one's is
  // under way.
  std::vector<std::vector<uint32_t>> queues_;
  std::vector<Asker> askers_;
  RowServer rows_;
  std::deque<Lane> lanes_;
  Progress progress_;
  // Of the last update to begin.
  v1::Hyperparameters hyperparameters_;
  // How many updates the tables have had.
  uint64_t row_updates_ = 0;
  // Of a sync job: the steps in which somebody has worked, the oldest version that it can still
  // serve, and the last steps that have come to any block and to the tables.
  uint64_t sync_steps_;
  uint64_t oldest_;
  uint64_t touched_;
  uint64_t rows_step_ = 0;
  bool leaving_ = false;
  Output output_;
};

}  // namespace gradwire::pserver
