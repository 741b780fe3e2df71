#include "pserver/storage/record_map.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace gradwire {
namespace {

constexpr size_t kPageFloats = 64 << 10;
// The first page is smaller by this many doublings, but has one record at least.
constexpr int kDoublings = 8;
constexpr double kGrowth = 1.25;
// An index grows once its groups have this many ids on average.
constexpr double kRoomPerGroup = 8.5;

// Zeros that begin at a cache line. An aligned allocation would leave splinters on both sides,
// which keep the holes of outgrown indexes from merging.
Floats NewIndexPage(size_t floats) {
  constexpr size_t kLine = 64;
  const auto memory = std::make_shared<char[]>(floats * sizeof(float) + kLine);
  char* const start = memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % kLine;
  return {memory, reinterpret_cast<float*>(start)};
}

}  // namespace

RecordMap::RecordMap(size_t size, BufferPool pool, Stripes stripes)
    : record_size_(size),
      page_bits_(std::bit_width(std::max<size_t>(1, kPageFloats / size)) - 1),
      stripes_(stripes),
      pool_(std::move(pool)),
      indexes_(1) {}

RecordMap::Index& RecordMap::OwnIndexOf(uint32_t bucket) {
  if (index_of_bucket_[bucket] == 0) {
    const Range sharers = stripes_.BucketsIn(stripes_.Of(bucket));
    std::fill_n(&index_of_bucket_[sharers.begin], sharers.size(), indexes_.size());
    indexes_.emplace_back();
  }
  return indexes_[index_of_bucket_[bucket]];
}

// Which slot has the id is a toss-up, so no branch asks.
inline uint32_t RecordMap::Group::NumberOf(uint64_t id) const {
  uint32_t number = 0;
#pragma GCC unroll 10
  for (size_t slot = 0; slot < kSlots; ++slot) number |= numbers[slot] & -uint32_t{ids[slot] == id};
  return number;
}

inline uint32_t RecordMap::Index::NumberOf(uint64_t id, uint64_t hash) const {
  for (size_t at = Home(hash), left = groups; left > 0; at = After(at), --left) {
    const Group& group = (*this)[at];
    const uint32_t number = group.NumberOf(id);
    if (number != 0 || !group.MayHavePassed(hash)) return number;
  }
  return 0;
}

inline void RecordMap::Index::Add(uint64_t id, uint64_t hash, uint32_t number) {
  size_t at = Home(hash);
  for (; (*this)[at].size == Group::kSlots; at = After(at)) {
    (*this)[at].passer_bits |= Group::PasserBit(hash);
    ++(*this)[at].passers;
  }
  Group& group = (*this)[at];
  group.ids[group.size] = id;
  group.numbers[group.size++] = number;
  ++size;
}

uint32_t RecordMap::Index::Remove(uint64_t id, uint64_t hash) {
  size_t at = Home(hash);
  for (; (*this)[at].NumberOf(id) == 0; at = After(at)) {
    GW_CHECK((*this)[at].passers > 0);
    if (--(*this)[at].passers == 0) (*this)[at].passer_bits = 0;
  }
  Group& group = (*this)[at];
  const size_t slot = std::ranges::find(group.ids, id) - group.ids, last = --group.size;
  const uint32_t number = group.numbers[slot];
  group.ids[slot] = group.ids[last];
  group.numbers[slot] = group.numbers[last];
  group.numbers[last] = 0;
  --size;
  return number;
}

template <typename Callback>
void RecordMap::Index::ForEach(Callback visit) const {
  for (size_t at = 0; at < groups; ++at) {
    const Group& group = (*this)[at];
    for (size_t slot = 0; slot < group.size; ++slot) visit(group.ids[slot], group.numbers[slot]);
  }
}

inline float* RecordMap::Record(uint32_t number) const {
  if (number-- == 0) return nullptr;
  return pages_[number >> page_bits_].get() + (number & ((1u << page_bits_) - 1)) * record_size_;
}

float* RecordMap::Find(uint64_t id) const {
  const uint64_t hash = HashOfId(id);
  return Record(IndexOf(BucketOfHash(hash)).NumberOf(id, hash));
}

void RecordMap::Find(absl::Span<const uint64_t> ids, float** records) const {
  std::fill_n(records, ids.size(), nullptr);
  constexpr size_t kRun = 256;
  static constexpr Group kNothing = {};
  for (size_t first = 0; first < ids.size(); first += kRun) {
    const absl::Span<const uint64_t> run = ids.subspan(first, kRun);
    uint64_t hashes[kRun];
    const Group* homes[kRun];
    for (size_t i = 0; i < run.size(); ++i) {
      const Index& index = IndexOf(BucketOfHash(hashes[i] = HashOfId(run[i])));
      homes[i] = index.groups > 0 ? &index[index.Home(hashes[i])] : &kNothing;
      __builtin_prefetch(homes[i]);
      __builtin_prefetch(&homes[i]->size);
    }
    // The ids are sorted into those that are at home and those that may be further on, by counters
    // and not by branches, which would often be mispredicted.
    uint32_t numbers[kRun], at_home[kRun], further[kRun];
    size_t at_home_count = 0, further_count = 0;
    for (size_t i = 0; i < run.size(); ++i) {
      numbers[i] = homes[i]->NumberOf(run[i]);
      at_home[at_home_count] = further[further_count] = i;
      at_home_count += numbers[i] != 0;
      further_count += (numbers[i] == 0) & homes[i]->MayHavePassed(hashes[i]);
    }
    for (const size_t i : absl::Span(further, further_count)) {
      const Index& index = IndexOf(BucketOfHash(hashes[i]));
      const Group& next = index[index.After(index.Home(hashes[i]))];
      __builtin_prefetch(&next);
      __builtin_prefetch(&next.size);
    }
    for (const size_t i : absl::Span(at_home, at_home_count))
      records[first + i] = Record(numbers[i]);
    for (const size_t i : absl::Span(further, further_count)) records[first + i] = Find(run[i]);
  }
}

absl::Status RecordMap::Reserve(uint32_t bucket, size_t records) {
  if (records <= IndexOf(bucket).groups * kRoomPerGroup) return absl::OkStatus();
  if (records > UINT32_MAX) return Exhausted("a bucket has 2^32 rows at most");
  Index& index = OwnIndexOf(bucket);
  double groups = std::pow(2, 1.0 * bucket / kBuckets);
  // A small index doubles, since allocating it takes longer than filling it, and wastes little.
  constexpr double kSmall = 25;
  while (std::floor(groups) * kRoomPerGroup < records) groups *= groups < kSmall ? 2 : kGrowth;
  Index grown{.groups = static_cast<uint32_t>(groups)};
  for (size_t first = 0; first < grown.groups; first += Index::kPageGroups) {
    const size_t page_groups = std::min(grown.groups - first, Index::kPageGroups);
    const size_t floats = page_groups * sizeof(Group) / sizeof(float);
    // The last page is only as long as it has to be, so it is not one of the pool's.
    const bool is_whole = page_groups == Index::kPageGroups;
    GW_ASSIGN_OR_RETURN(Floats page, is_whole ? pool_.Take(floats) : NewIndexPage(floats));
    if (is_whole) std::memset(page.get(), 0, floats * sizeof(float));
    grown.pages.push_back(std::move(page));
  }
  if (grown.pages.size() == 1) grown.only_page = reinterpret_cast<Group*>(grown.pages[0].get());
  index.ForEach([&](uint64_t id, uint32_t number) { grown.Add(id, HashOfId(id), number); });
  bytes_ += grown.bytes() - index.bytes();
  index = std::move(grown);
  return absl::OkStatus();
}

absl::Status RecordMap::AddPage() {
  const int halvings = std::clamp<int64_t>(kDoublings - std::ssize(pages_), 0, page_bits_);
  const uint64_t before = pages_.size() << page_bits_, records = 1u << (page_bits_ - halvings);
  if (before + records > UINT32_MAX) return Exhausted("a pserver has 2^32 rows of a table at most");
  // The pool would keep a small page for good, and few maps could use it again.
  const size_t floats = records * record_size_;
  GW_ASSIGN_OR_RETURN(Floats page, halvings > 0 ? AllocateHost(floats) : pool_.Take(floats));
  pages_.push_back(std::move(page));
  bytes_ += floats * sizeof(float);
  last_used_ = before;
  last_in_page_ = before + records;
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> RecordMap::NewRecord() {
  if (const uint32_t number = spare_) {
    std::memcpy(&spare_, Record(number), sizeof spare_);
    return number;
  }
  if (orphans_.empty() && !erased_.empty()) {
    const Index& index = erased_.back();
    index.ForEach([&](uint64_t, uint32_t number) { orphans_.push_back(number); });
    bytes_ -= index.bytes();
    erased_.pop_back();
  }
  if (!orphans_.empty()) {
    // They lie anywhere, unlike new records.
    constexpr size_t kAhead = 16, kLineFloats = 16;
    const float* later = Record(orphans_[orphans_.size() - std::min(orphans_.size(), kAhead)]);
    for (size_t i = 0; i < std::min(record_size_, 4 * kLineFloats); i += kLineFloats)
      __builtin_prefetch(later + i, 1);
    const uint32_t number = orphans_.back();
    orphans_.pop_back();
    return number;
  }
  if (last_used_ == last_in_page_) GW_RETURN_IF_ERROR(AddPage());
  return ++last_used_;
}

absl::StatusOr<float*> RecordMap::FindOrInsert(uint64_t id) {
  const uint64_t hash = HashOfId(id);
  Index& index = OwnIndexOf(BucketOfHash(hash));
  if (const uint32_t number = index.NumberOf(id, hash)) return Record(number);
  if (index.size + 1 > index.groups * kRoomPerGroup)
    GW_RETURN_IF_ERROR(Reserve(BucketOfHash(hash), size_t{index.size} + 1));
  GW_ASSIGN_OR_RETURN(const uint32_t number, NewRecord());
  index.Add(id, hash, number);
  return Record(number);
}

void RecordMap::Erase(uint64_t id) {
  const uint64_t hash = HashOfId(id);
  const uint32_t number = OwnIndexOf(BucketOfHash(hash)).Remove(id, hash);
  std::memcpy(Record(number), &spare_, sizeof spare_);
  spare_ = number;
  ++erasures_;
}

void RecordMap::EraseBucket(uint32_t bucket) {
  if (size(bucket) == 0) return;
  erasures_ += size(bucket);
  erased_.push_back(std::exchange(OwnIndexOf(bucket), {}));
}

void RecordMap::ForEach(uint32_t bucket, Visit visit) const {
  IndexOf(bucket).ForEach([&](uint64_t id, uint32_t number) { visit(id, Record(number)); });
}

}  // namespace gradwire
