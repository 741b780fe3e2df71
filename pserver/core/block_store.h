#pragma once

#include <vector>

#include "common/plan/page.h"
#include "proto/internal/pserver.pb.h"
#include "pserver/core/task.h"

namespace gradwire::pserver {

// The weights and optimizer state of a pserver's blocks, which go by their positions in the shard.
// What it has handed out for sending never changes. An INVALID_ARGUMENT has changed nothing.
class BlockStore {
 public:
  using Ids = google::protobuf::RepeatedField<uint32_t>;

  // `program` must outlive it.
  explicit BlockStore(const v1::PserverProgram& program)
      : program_(program), blocks_(program.blocks_size()) {}

  // For a message that has `payload` or, if that is null, none.
  absl::StatusOr<std::vector<size_t>> Locate(const Ids& ids, const Payload* payload) const;
  // A buffer with a block's worth of the payload.
  absl::StatusOr<Floats> Receive(size_t index, PayloadReader& reader);

  bool HasAllWeights() const;

  // Gives an item that has gradients what its update needs. One at a time for each block.
  void BeginUpdate(Task::Item& item, const v1::Hyperparameters& hyperparameters,
                   double sum_of_squares);
  // With the `step` of a sync job, the old weights are kept until ForgetBefore passes it.
  void EndUpdate(Task::Item& item, std::optional<uint64_t> step);
  void ForgetBefore(uint64_t step);
  // The last step of a sync job that has changed it.
  uint64_t step(size_t index) const { return blocks_[index].step; }

  absl::StatusOr<Payload> ReadPage(v1::TensorPage& page);
  // An update that is under way is lost.
  absl::Status WritePage(const v1::TensorPage& page, const Payload& payload);

  // All of them, as they are now.
  std::vector<Page> Snapshot();

  // As they were after `step`, for Values.
  Payload::Chunk Weights(size_t index, uint64_t step) const;
  // Of the weights.
  uint64_t changes(size_t index) const { return blocks_[index].changes; }
  size_t size() const { return blocks_.size(); }
  const BufferPool& pool() const { return pool_; }

 private:
  struct Block {
    Floats weights;
    Floats previous;
    uint64_t step = 0;
    // The optimizer's state, and how many updates it has seen.
    std::array<Floats, kMaxSlots> slots;
    uint64_t updates = 0;
    uint64_t changes = 0;
    // The slots have been handed out since the last update.
    bool lent = false;
    bool overwritten = false;
  };

  Payload::Chunk ChunkOf(size_t index, const Floats& values) const;

  const v1::PserverProgram& program_;
  BufferPool pool_;
  std::vector<Block> blocks_;
};

}  // namespace gradwire::pserver
