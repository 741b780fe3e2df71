#include "common/job/layout.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "common/rows/buckets.h"

namespace gradwire {
namespace {

// By old partition: the new partition on the same pserver, if that stays.
using Successors = std::vector<std::optional<uint32_t>>;

void RebalanceBlocks(const v1::Plan& plan, const Successors& successors, wire::Layout& layout) {
  struct Load {
    uint64_t elements = 0;
    // The size and the id of each block.
    std::set<std::pair<uint64_t, uint32_t>> blocks;
    bool is_new = true;
  };
  std::vector<Load> loads(layout.pservers_size());
  const auto give = [&](Load& load, std::pair<uint64_t, uint32_t> block) {
    load.elements += block.first;
    load.blocks.insert(block);
    layout.set_block_owners(block.second, &load - loads.data());
  };
  for (const std::optional<uint32_t>& partition : successors) {
    if (partition) loads[*partition].is_new = false;
  }
  std::set<std::pair<uint64_t, uint32_t>, std::greater<>> orphans;
  for (const v1::Block& block : plan.trainer().blocks()) {
    const std::optional<uint32_t> heir = successors[block.pserver()];
    heir ? give(loads[*heir], {block.size(), block.id()})
         : void(orphans.emplace(block.size(), block.id()));
  }
  for (const auto& block : orphans)
    give(*std::ranges::min_element(loads, {}, &Load::elements), block);

  // The fullest old partition gives the emptiest new one its largest block that narrows their gap.
  while (true) {
    Load& from = *std::ranges::max_element(
        loads, {}, [](const Load& load) { return std::pair(!load.is_new, load.elements); });
    Load& to = *std::ranges::min_element(
        loads, {}, [](const Load& load) { return std::pair(!load.is_new, load.elements); });
    if (from.is_new || !to.is_new || from.elements <= to.elements) return;
    const auto too_large = from.blocks.lower_bound({from.elements - to.elements, 0});
    if (too_large == from.blocks.begin()) return;
    const auto block = from.blocks.extract(std::prev(too_large)).value();
    from.elements -= block.first;
    give(to, block);
  }
}

// Each partition gets an equal number of the table's buckets. It keeps its lowest, and takes a run
// of those that are free, so that it has few ranges.
void RebalanceBuckets(uint32_t table, const Successors& successors, uint32_t partitions,
                      absl::Span<uint32_t> owners) {
  std::vector<uint32_t> held(partitions), order(partitions), room(partitions);
  for (const uint32_t owner : owners) {
    if (const std::optional<uint32_t> heir = successors[owner]) ++held[*heir];
  }
  // Those that hold the most get the odd buckets. Among equals the tables take turns.
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin(), order.begin() + table % partitions, order.end());
  std::ranges::stable_sort(order, std::greater<>(), [&](uint32_t each) { return held[each]; });
  for (uint32_t i = 0; i < partitions; ++i)
    room[order[i]] = kBuckets / partitions + (i < kBuckets % partitions);

  std::vector<uint32_t*> free;
  for (uint32_t& owner : owners) {
    const std::optional<uint32_t> heir = successors[owner];
    if (heir && room[*heir] > 0) {
      --room[owner = *heir];
    } else {
      free.push_back(&owner);
    }
  }
  uint32_t next = 0;
  for (uint32_t* owner : free) {
    while (room[next] == 0) ++next;
    --room[*owner = next];
  }
}

}  // namespace

void RecordOwners(const v1::Plan& plan, wire::Layout& layout) {
  layout.clear_block_owners();
  for (const v1::Block& block : plan.trainer().blocks()) layout.add_block_owners(block.pserver());
  layout.mutable_bucket_owners()->Resize(plan.trainer().tables_size() * kBuckets, 0);
  for (int partition = 0; partition < plan.pservers_size(); ++partition) {
    for (int table = 0; table < plan.trainer().tables_size(); ++table) {
      for (const uint32_t bucket : BucketsOf(plan.pservers(partition), table))
        layout.set_bucket_owners(table * kBuckets + bucket, partition);
    }
  }
}

absl::Status ApplyLayout(const wire::Layout& layout, v1::Plan& plan) {
  v1::TrainerProgram& trainer = *plan.mutable_trainer();
  if (layout.block_owners_size() != trainer.blocks_size() ||
      size_t(layout.bucket_owners_size()) != size_t{kBuckets} * trainer.tables_size()) {
    return Refused("the job's model has other blocks or tables than this trainer's");
  }
  v1::PserverProgram empty = plan.pservers(0);
  empty.clear_blocks();
  for (v1::BucketSet& buckets : *empty.mutable_buckets()) buckets.Clear();
  plan.clear_pservers();
  for (int i = 0; i < layout.pservers_size(); ++i) *plan.add_pservers() = empty;
  for (v1::Block& block : *trainer.mutable_blocks()) {
    block.set_pserver(layout.block_owners(block.id()));
    *plan.mutable_pservers(block.pserver())->add_blocks() = block;
  }
  for (int i = 0; i < layout.bucket_owners_size(); ++i) {
    const uint32_t bucket = i % kBuckets, owner = layout.bucket_owners(i);
    auto& ranges = *plan.mutable_pservers(owner)->mutable_buckets(i / kBuckets)->mutable_ranges();
    if (bucket == 0 || layout.bucket_owners(i - 1) != owner) ranges.Add()->set_begin(bucket);
    ranges.rbegin()->set_end(bucket + 1);
  }
  return absl::OkStatus();
}

wire::Layout Rebalance(const wire::Layout& old, const v1::Plan& plan, const Pservers& pservers) {
  wire::Layout layout = old;
  RecordOwners(plan, layout);
  *layout.mutable_pservers() = pservers;
  Successors successors;
  for (const wire::Layout::Pserver& pserver : old.pservers())
    successors.push_back(PositionOf(layout, pserver.id()));
  for (wire::Layout::Pserver& pserver : *layout.mutable_pservers()) {
    const std::optional<uint32_t> before = PositionOf(old, pserver.id());
    before ? void(pserver = old.pservers(*before)) : pserver.set_added(true);
  }
  RebalanceBlocks(plan, successors, layout);
  for (int table = 0; table < plan.trainer().tables_size(); ++table) {
    uint32_t* owners = layout.mutable_bucket_owners()->mutable_data() + size_t{kBuckets} * table;
    RebalanceBuckets(table, successors, pservers.size(), {owners, kBuckets});
  }
  return layout;
}

}  // namespace gradwire
