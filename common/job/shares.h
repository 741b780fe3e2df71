// Who contributes which slices of a step.

#pragma once

#include <vector>

#include "common/optimizer/sum_tree.h"
#include "proto/internal/control.pb.h"

namespace gradwire {

// One contribution to a step: the sum of the gradients of one node of the tree of slices.
struct Share {
  // The trainer's rank and its id.
  uint32_t rank = 0;
  uint32_t trainer = 0;
  SliceRun slices;
};

// How many parts a view's batches are cut into: --slices, or else one for each trainer.
inline uint32_t SliceCount(const wire::ClusterView& view) {
  return view.slices() != 0 ? view.slices() : view.trainers_size();
}

// The shares of a sync step in a valid view, in order. Each trainer has a run of slices, and
// contributes it as the fewest whole nodes. With a power of two of trainers that is one node each.
std::vector<Share> SharesOf(const wire::ClusterView& view);

// The shares of one trainer, and the number of the first among all of the step's.
struct OwnShares {
  uint32_t first = 0;
  std::vector<SliceRun> slices;
};
// In a `relaxed` job each trainer has the one share of its own rank.
OwnShares OwnSharesOf(const wire::ClusterView& view, uint32_t rank, bool relaxed);

}  // namespace gradwire
