#include "common/job/shares.h"

#include <algorithm>
#include <bit>

namespace gradwire {
namespace {

// Runs differ by one slice at most.
SliceRun RunOfRank(uint32_t slices, uint32_t rank, uint32_t trainers) {
  if (std::has_single_bit(trainers)) {
    SliceRun node{0, slices};
    for (uint32_t bit = trainers / 2; bit > 0; bit /= 2)
      node = rank & bit ? node.right() : node.left();
    return node;
  }
  const uint32_t each = slices / trainers, extra = slices % trainers;
  // The last trainers take one more, since the lead also reports and evaluates.
  const uint32_t longer_before = rank - std::min(rank, trainers - extra);
  return {rank * each + longer_before, each + (rank >= trainers - extra)};
}

void AddNodesWithin(SliceRun run, SliceRun node, std::vector<SliceRun>& nodes) {
  if (node.end() <= run.first || run.end() <= node.first) return;
  if (run.first <= node.first && node.end() <= run.end()) return nodes.push_back(node);
  AddNodesWithin(run, node.left(), nodes);
  AddNodesWithin(run, node.right(), nodes);
}

}  // namespace

std::vector<Share> SharesOf(const wire::ClusterView& view) {
  const uint32_t slices = SliceCount(view), trainers = view.trainers_size();
  std::vector<Share> shares;
  for (uint32_t rank = 0; rank < trainers; ++rank) {
    std::vector<SliceRun> nodes;
    AddNodesWithin(RunOfRank(slices, rank, trainers), {0, slices}, nodes);
    for (const SliceRun& node : nodes) shares.push_back({rank, view.trainers(rank), node});
  }
  return shares;
}

OwnShares OwnSharesOf(const wire::ClusterView& view, uint32_t rank, bool relaxed) {
  if (relaxed) return {rank, {{rank, 1}}};
  OwnShares own;
  for (const Share& share : SharesOf(view)) {
    own.first += share.rank < rank;
    if (share.rank == rank) own.slices.push_back(share.slices);
  }
  return own;
}

}  // namespace gradwire
