#pragma once

#include <optional>
#include <vector>

#include "common/base/payload.h"
#include "common/tensor/buffer_pool.h"
#include "proto/pserver.pb.h"
#include "pserver/core/task.h"

namespace gradwire::pserver {

// One pserver's blocks and the one step that is open on them. It knows trainers by id, and nothing
// of streams or time.
//
// A call that returns an error was given a malformed message, and has changed nothing. Whatever has
// been seen before, or belongs to an earlier step, is ignored.
class Shard {
 public:
  // Its envelope has a step but no generation.
  struct Message {
    v1::PserverMessage header;
    Payload payload;
  };

  struct Output {
    // For every trainer.
    std::vector<Message> messages;
    std::vector<Task> tasks;
    // If not OK, the job cannot go on.
    absl::Status failure;
  };

  // `program` has passed CheckJoin.
  Shard(v1::PserverProgram program, uint32_t trainers);

  absl::Status Initialize(const v1::Initialize& initialize, const Payload& payload);
  bool initialized() const { return uninitialized_ == 0; }

  // These need an initialized shard.
  absl::Status Push(uint32_t trainer, uint64_t step, const v1::Push& push, const Payload& payload);
  absl::Status Commit(uint32_t trainer, uint64_t step, const v1::Commit& commit);
  absl::Status SetGlobalNorm(uint64_t step, double sum_of_squares);
  absl::StatusOr<std::vector<Message>> Pull(uint64_t step, const v1::Pull& pull) const;
  void TaskDone(Task task);

  // What the calls since the last one have brought about.
  Output TakeOutput() { return std::exchange(output_, {}); }

  uint64_t open_step() const { return open_.step; }
  bool HasCommitted(uint32_t trainer) const { return open_.commits[trainer].has_value(); }

 private:
  using Ids = google::protobuf::RepeatedField<uint32_t>;

  struct Contribution {
    Floats values;
    uint32_t revision = 0;
  };

  struct Block {
    Floats weights;
    // The optimizer's state, and how many updates it has seen.
    std::array<Floats, kMaxSlots> slots;
    uint64_t updates = 0;
    uint64_t version = 0;
    // By trainer.
    std::vector<Contribution> contributions;
    // Every contribution to the open step is here, and no other is taken.
    bool sealed = false;
  };

  struct Step {
    uint64_t step = 0;
    // By trainer. Their `absent` lists are sorted.
    std::vector<std::optional<v1::Commit>> commits;
    // Set once every trainer has committed.
    const v1::Hyperparameters* hyperparameters = nullptr;
    double weight_divisor = 1;
    v1::StepTotals totals;

    v1::BlockNorms norms;
    size_t summed = 0;
    bool norms_published = false;
    std::optional<double> global_norm;
    size_t updated = 0;
  };

  // Positions in the shard, for a message that has `payload` or, if that is null, none.
  absl::StatusOr<std::vector<size_t>> Locate(const Ids& ids, const Payload* payload) const;
  absl::StatusOr<Floats> Receive(size_t index, PayloadReader& reader);
  absl::Status CheckNotAhead(uint64_t step) const;
  absl::Status CheckCommit(uint32_t trainer, const v1::Commit& commit) const;
  void OpenStep(uint64_t step);
  void OnAllCommitted();
  // Seals those of the blocks that have become complete, and starts their next task.
  void Advance(const std::vector<size_t>& indices);
  void Schedule(Task::Kind kind, const std::vector<size_t>& indices);
  Task::Item MakeItem(Task::Kind kind, size_t index);
  absl::Status Blame(const Task::Item& item) const;
  void FinishStepIfDone();
  void AppendValues(uint64_t step, size_t index, std::vector<Message>& messages) const;
  std::vector<size_t> AllIndices() const;
  const v1::TensorSpec& TensorOf(size_t index) const;

  const v1::PserverProgram program_;
  const uint32_t trainers_;
  BufferPool pool_;
  std::vector<Block> blocks_;
  size_t uninitialized_;
  Step open_;
  // Kept for a trainer that missed its end.
  Step previous_;
  Output output_;
};

}  // namespace gradwire::pserver
