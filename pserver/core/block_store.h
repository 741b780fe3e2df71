#pragma once

#include <vector>

#include "common/base/payload.h"
#include "proto/pserver.pb.h"
#include "pserver/core/task.h"

namespace gradwire::pserver {

// The weights and optimizer state of a pserver's blocks, which go by their positions in the shard.
// What it has handed out for sending never changes. An INVALID_ARGUMENT has changed nothing.
class BlockStore {
 public:
  using Ids = google::protobuf::RepeatedField<uint32_t>;

  // `program` must outlive it.
  explicit BlockStore(const v1::PserverProgram& program)
      : program_(program), blocks_(program.blocks_size()), uninitialized_(blocks_.size()) {}

  // For a message that has `payload` or, if that is null, none.
  absl::StatusOr<std::vector<size_t>> Locate(const Ids& ids, const Payload* payload) const;
  // A buffer with a block's worth of the payload.
  absl::StatusOr<Floats> Receive(size_t index, PayloadReader& reader);

  // A block keeps the first values that it gets.
  absl::Status Initialize(const std::vector<size_t>& indices, const Payload& payload);
  bool initialized() const { return uninitialized_ == 0; }

  // Gives an item that has gradients what its update needs. One at a time for each block.
  void BeginUpdate(Task::Item& item, const v1::Hyperparameters& hyperparameters,
                   double sum_of_squares);
  void EndUpdate(Task::Item& item);

  absl::StatusOr<Payload> ReadPage(v1::TensorPage& page);
  // An update that is under way is lost.
  absl::Status WritePage(const v1::TensorPage& page, const Payload& payload);

  Payload::Chunk Weights(size_t index) const { return ChunkOf(index, blocks_[index].weights); }
  // Of the weights.
  uint64_t changes(size_t index) const { return blocks_[index].changes; }
  size_t size() const { return blocks_.size(); }
  const BufferPool& pool() const { return pool_; }

 private:
  struct Block {
    Floats weights;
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
  size_t uninitialized_;
};

}  // namespace gradwire::pserver
