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
  };

  struct Output {
    std::vector<Message> messages;
    std::vector<Task> tasks;
    // If not OK, the job cannot go on.
    absl::Status failure;
  };

  // `program` has passed CheckJoin.
  Shard(v1::PserverProgram program, const ServerOptions& options);

  absl::Status Initialize(const v1::Initialize& initialize, const Payload& payload);
  bool initialized() const { return blocks_.initialized() && rows_.initialized(); }

  // These need an initialized shard.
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
  // Of the job.
  uint64_t steps_done() const;
  const RowServer& rows() const { return rows_; }

 private:
  Lane& LaneOf(uint32_t trainer) { return lanes_[program_.relaxed() ? trainer : 0]; }
  const Lane& LaneOf(uint32_t trainer) const { return lanes_[program_.relaxed() ? trainer : 0]; }
  absl::StatusOr<Payload> ReadState(v1::StatePage& page);
  absl::Status WriteState(const v1::StatePage& page, const Payload& payload);
  absl::Status Edit(uint32_t trainer, const v1::StatePage& page, const Payload& payload);
  absl::Status CheckCommit(uint32_t trainer, const v1::Commit& commit) const;
  void OnAllCommitted(Lane& lane);
  void ReleaseRefreshes();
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
  // By trainer: the ticket of its last write.
  std::vector<std::optional<uint64_t>> writes_;
  RowServer rows_;
  std::deque<Lane> lanes_;
  Progress progress_;
  // Of the last update to begin.
  v1::Hyperparameters hyperparameters_;
  // How many updates the tables have had.
  uint64_t row_updates_ = 0;
  // Of a sync job: those in which somebody has worked.
  uint64_t sync_steps_ = 0;
  Output output_;
};

}  // namespace gradwire::pserver
