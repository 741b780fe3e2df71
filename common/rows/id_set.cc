#include "common/rows/id_set.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "common/rows/buckets.h"

namespace gradwire {

namespace {

// For each id, at least.
constexpr size_t kSlots = 3;

// Of 2^bits slots. It is cheaper than HashOfId, and good enough for a table that is mostly empty.
size_t HomeOf(uint64_t id, int bits) {
  id *= 0x9e3779b97f4a7c15;
  return (id ^ id >> 32) * 0xd6e8feb86659fd93 >> (64 - bits);
}

}  // namespace

void IdSet::Clear() {
  slots_.assign(std::bit_ceil(kSlots * ids_.size()), 0);
  ids_.resize(1);
}

void IdSet::Rebuild(size_t slots) {
  slots_.assign(slots, 0);
  for (size_t i = 1; i < ids_.size(); ++i) {
    size_t slot = HomeOf(ids_[i], std::countr_zero(slots));
    while (slots_[slot] != 0) slot = (slot + 1) & (slots - 1);
    slots_[slot] = i;
  }
}

void IdSet::Add(absl::Span<const uint64_t> ids, uint32_t* positions) {
  constexpr size_t kRun = 64;
  for (size_t first = 0; first < ids.size(); first += kRun) {
    const absl::Span<const uint64_t> run = ids.subspan(first, kRun);
    uint32_t next = ids_.size();
    if (kSlots * (next + run.size()) > slots_.size())
      Rebuild(std::bit_ceil(kSlots * (next + run.size())));
    ids_.resize(next + run.size());
    const size_t mask = slots_.size() - 1;
    uint32_t* const slots = slots_.data();
    uint64_t* const known = ids_.data();
    size_t homes[kRun];
    for (size_t i = 0; i < run.size(); ++i) {
      homes[i] = HomeOf(run[i], std::countr_zero(mask + 1));
      __builtin_prefetch(slots + homes[i]);
    }
    for (size_t i = 0; i < run.size(); ++i) __builtin_prefetch(known + slots[homes[i]]);
    // Whether an id is new is a toss-up, so no branch asks: an empty slot matches any id.
    for (size_t i = 0; i < run.size(); ++i) {
      const uint64_t id = known[0] = known[next] = run[i];
      size_t slot = homes[i];
      while (known[slots[slot]] != id) slot = (slot + 1) & mask;
      const uint32_t is_new = slots[slot] == 0;
      *positions++ = (slots[slot] |= next & -is_new) - 1;
      next += is_new;
    }
    ids_.resize(next);
  }
}

void IdSet::SortByBucket() {
  const absl::Span<const uint64_t> all = ids();
  std::array<uint32_t, kBuckets> next = {};
  moved_to_.resize(all.size());
  sorted_.resize(ids_.size());
  for (size_t i = 0; i < all.size(); ++i) ++next[moved_to_[i] = BucketOf(all[i])];
  std::exclusive_scan(next.begin(), next.end(), next.begin(), uint32_t{0});
  for (size_t i = 0; i < all.size(); ++i)
    sorted_[1 + (moved_to_[i] = next[moved_to_[i]]++)] = all[i];
  sorted_[0] = 0;
  ids_.swap(sorted_);
}

void IdSet::Renumber(absl::Span<uint32_t> positions) const {
  for (uint32_t& position : positions) position = moved_to_[position];
}

void IdSet::Index(absl::Span<const uint64_t> ids, std::vector<uint32_t>& positions) {
  positions.resize(ids.size());
  Clear();
  Add(ids, positions.data());
  SortByBucket();
  Renumber(absl::MakeSpan(positions));
}

}  // namespace gradwire
