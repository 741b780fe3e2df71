#pragma once

#include "pserver/storage/block_memory.h"
#include "pserver/storage/table_set.h"

namespace gradwire {

// Some blocks and some buckets of a model, with their optimizer state. A pserver holds one for each
// of its replicas, and a local run holds one with the whole model. It knows nothing of trainers,
// steps or streams, and is for one thread at a time.
//
// Blocks go by their positions in the program. A call that returns INVALID_ARGUMENT has changed
// nothing.
class Partition {
 public:
  // `program` is valid.
  Partition(v1::PserverProgram program, const TableBudget& budget,
            std::shared_ptr<BlockMemory> memory);

  const v1::PserverProgram& program() const { return program_; }
  const std::shared_ptr<BlockMemory>& memory() const { return memory_; }
  size_t block_count() const { return blocks_.size(); }
  // How many planes each block has. The last is only for a job that carries errors.
  uint32_t planes() const { return CarriesErrors(program_) ? kPlanes : kErrorPlane; }
  const v1::TensorSpec& TensorOf(size_t block) const;
  TableSet& tables() { return tables_; }
  const TableSet& tables() const { return tables_; }

  // Takes over what it has in common with `old`, a partition of the same model in another layout.
  // Nothing is copied, and `old` stays whole until this one is updated or drops its foreign
  // buckets.
  void Inherit(const Partition& old);

  bool HasAllWeights() const;
  const Floats& weights(size_t block) const { return blocks_[block].weights; }
  // Counts the updates and the writes of a block's weights, so that a reader can tell whether they
  // have changed.
  uint64_t changes(size_t block) const { return blocks_[block].changes; }

  // Checks that a step's hyperparameters have an optimizer for everything here, and that none has
  // changed its kind since the last AcceptHyperparameters.
  absl::Status CheckHyperparameters(const v1::Hyperparameters& hyperparameters) const;
  void AcceptHyperparameters(const v1::Hyperparameters& checked) { hyperparameters_ = checked; }

  // An update is made here, measured by `memory()` if the step needs the norm, begun, applied by
  // `memory()`, and ended. A block may have one that is begun and not ended.
  BlockUpdate NewUpdate(size_t block, const v1::Hyperparameters& hyperparameters,
                        std::vector<BlockUpdate::Gradient> gradients) const;
  // `sum_of_squares` is that of the whole model's merged gradient, if the step clips.
  void BeginUpdate(BlockUpdate& update, const v1::Hyperparameters& hyperparameters,
                   double sum_of_squares);
  void EndUpdate(BlockUpdate& update);
  // The error of an update that has been measured or applied, if a result is not finite.
  absl::Status CheckFinite(const BlockUpdate& update, uint64_t step) const;

  // Reads a whole plane of a block, or rows as TableSet::ReadRows does.
  absl::StatusOr<Page> Read(const v1::StatePage& wanted);
  // Adds a page for each plane of a block.
  absl::Status ReadBlock(size_t block, std::vector<Page>& pages);
  // An update of the same block that has begun is lost. A page of a plane that the job does not
  // have is dropped.
  absl::Status Write(const v1::StatePage& page, const Payload& payload);

  // All its pages as they are now, whatever steps follow. There may be one such source at a time,
  // which must not outlive the partition. `changes` are as for TableSet::Snapshot.
  absl::StatusOr<PageSource> Snapshot(std::vector<ChangeLog> changes);

 private:
  struct Block {
    Floats& plane(uint32_t index) {
      return index == 0 ? weights : index == kErrorPlane ? error : slots[index - 1];
    }

    Floats weights;
    std::array<Floats, kMaxSlots> slots;
    Floats error;
    // How many updates the optimizer's states have seen.
    uint64_t updates = 0;
    uint64_t changes = 0;
    bool slots_are_shared = false;
    bool written_during_update = false;
  };

  const v1::PserverProgram program_;
  const std::shared_ptr<BlockMemory> memory_;
  std::vector<Block> blocks_;
  TableSet tables_;
  v1::Hyperparameters hyperparameters_;
};

// The bytes of a partition's dense weights.
uint64_t DenseBytes(const v1::PserverProgram& program);

}  // namespace gradwire
