#pragma once

#include <optional>
#include <vector>

#include "common/tensor/host_memory.h"
#include "proto/internal/pserver.pb.h"
#include "pserver/storage/table_set.h"

namespace gradwire::pserver {

// Trainers that take each step together, and the one step that they have open. A sync job has one
// lane, and a relaxed job one for each trainer. Its lists go by a trainer's position in it.
struct Lane {
  struct Contribution {
    Floats values;
    uint32_t revision = 0;
  };

  struct Block {
    std::vector<Contribution> contributions;
    // Every contribution to the open step is here, and no other is taken.
    bool sealed = false;
    // The last step that has updated it.
    uint64_t version = 0;
    // As in BlockStore, when it was last sent.
    uint64_t changes = 0;
    // The lowest-numbered trainer that has written its weights since the last step.
    uint32_t writer = UINT32_MAX;
  };

  struct Step {
    uint64_t step = 0;
    // Their `absent` lists are sorted.
    std::vector<std::optional<v1::Commit>> commits;
    // A refresh that waits for other lanes.
    bool held = false;
    // Set once every trainer has committed.
    const v1::Hyperparameters* hyperparameters = nullptr;
    // Otherwise the step only brings the present values.
    bool works = false;
    double weight_divisor = 1;
    v1::StepTotals totals;

    std::vector<std::optional<std::vector<OwnedRows>>> rows;
    // Set once they are all here.
    std::optional<std::vector<MergedRows>> merged_rows;

    // The counts are of blocks, with all the tables as one more.
    v1::BlockNorms norms;
    size_t summed = 0;
    bool norms_published = false;
    std::optional<double> global_norm;
    bool clipped = false;
    size_t updated = 0;
  };

  Lane(uint32_t first, uint32_t size, size_t block_count);

  // Keeps of the open step what a trainer that missed its end will ask for.
  void OpenNextStep();
  // Forgets the open step, and opens the one after `version`. It must not be busy.
  void Rewind(uint64_t version);
  absl::Status CheckNotAhead(uint64_t step) const;
  // Once all have committed: adds up their figures. An error if they disagree.
  absl::Status Tally();
  // Whether a block, of this tensor, has every committed contribution.
  bool IsComplete(size_t index, uint32_t tensor) const;
  // Whether a member has committed, and sent all that it has committed to.
  bool HasAllOf(uint32_t member, const v1::PserverProgram& program) const;
  float WeightOf(uint32_t member) const {
    return open.commits[member]->weight() / open.weight_divisor;
  }
  bool clips() const { return open.hyperparameters->clip_norm() > 0; }

  // The id of its first trainer.
  const uint32_t first;
  const uint32_t size;
  std::vector<Block> blocks;
  // How many of its blocks have a task, or wait for one.
  size_t busy = 0;
  Step open;
  Step previous;
};

inline bool Works(const v1::Commit& commit) {
  return !commit.has_refresh() && commit.activity() == v1::ACTIVITY_WORKING;
}
// For a commit whose `absent` is sorted.
bool IsAbsent(const v1::Commit& commit, uint32_t tensor);
uint32_t RevisionOf(const v1::Commit& commit, uint32_t tensor);

}  // namespace gradwire::pserver
