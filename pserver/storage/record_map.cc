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
constexpr double kGrowth = 1.25, kFullest = 0.8;

}  // namespace

RecordMap::RecordMap(size_t size, BufferPool pool)
    : record_size_(size),
      page_bits_(std::bit_width(std::max<size_t>(1, kPageFloats / size)) - 1),
      pool_(std::move(pool)),
      indexes_(1) {}

RecordMap::Index& RecordMap::OwnIndexOf(uint32_t bucket) {
  if (index_of_bucket_[bucket] == 0) {
    index_of_bucket_[bucket] = indexes_.size();
    indexes_.emplace_back();
  }
  return indexes_[index_of_bucket_[bucket]];
}

inline size_t RecordMap::Index::Probe(uint64_t id, uint64_t hash) const {
  size_t slot = Home(hash);
  while ((*this)[slot].id != id && (*this)[slot].record != 0) slot = After(slot);
  return slot;
}

inline float* RecordMap::Record(uint32_t number) const {
  if (number-- == 0) return nullptr;
  return pages_[number >> page_bits_].get() + (number & ((1u << page_bits_) - 1)) * record_size_;
}

float* RecordMap::Find(uint64_t id) const {
  const uint64_t hash = HashOfId(id);
  const Index& index = IndexOf(BucketOfHash(hash));
  return index.size == 0 ? nullptr : Record(index[index.Probe(id, hash)].record);
}

void RecordMap::Find(absl::Span<const uint64_t> ids, float** records) const {
  constexpr size_t kRun = 1024, kAhead = 24, kLineBytes = 64;
  static constexpr Entry kNothing[4] = {};
  const Entry* homes[kRun + kAhead];
  for (size_t first = 0; first < ids.size(); first += kRun) {
    const absl::Span<const uint64_t> run = ids.subspan(first, kRun);
    for (size_t i = 0; i < run.size(); ++i) {
      const uint64_t hash = HashOfId(run[i]);
      const Index& index = IndexOf(BucketOfHash(hash));
      homes[i] = index.size > 0 ? &index[index.Home(hash)] : kNothing;
    }
    std::fill_n(homes + run.size(), kAhead, kNothing);
    for (size_t i = 0; i < run.size(); ++i) {
      __builtin_prefetch(homes[i + kAhead]);
      __builtin_prefetch(reinterpret_cast<const char*>(homes[i + kAhead]) + kLineBytes);
      const Entry& home = *homes[i];
      *records++ = home.id == run[i] || home.record == 0 ? Record(home.record) : Find(run[i]);
    }
  }
}

absl::Status RecordMap::Reserve(uint32_t bucket, size_t records) {
  if (records <= IndexOf(bucket).capacity * kFullest) return absl::OkStatus();
  Index& index = OwnIndexOf(bucket);
  Index grown{.size = index.size};
  double capacity = 8 * std::pow(kGrowth, 1.0 * bucket / kBuckets);
  // A small index doubles, since allocating it takes longer than filling it, and wastes little.
  constexpr double kSmall = 256;
  while (std::floor(capacity) * kFullest < records) capacity *= capacity < kSmall ? 2 : kGrowth;
  grown.capacity = capacity;
  if (grown.capacity > UINT32_MAX) return Exhausted("a bucket has 2^32 rows at most");
  const size_t entries = std::min(grown.capacity, Index::kPageEntries);
  const size_t floats = entries * sizeof(Entry) / sizeof(float);
  while (grown.pages.size() * entries < grown.capacity) {
    GW_ASSIGN_OR_RETURN(Floats page,
                        entries < Index::kPageEntries ? AllocateHost(floats) : pool_.Take(floats));
    std::memset(page.get(), 0, floats * sizeof(float));
    grown.pages.push_back(std::move(page));
  }
  if (grown.pages.size() == 1) grown.only_page = reinterpret_cast<Entry*>(grown.pages[0].get());
  for (size_t slot = 0; slot < index.capacity; ++slot) {
    const Entry entry = index[slot];
    if (entry.record != 0) grown[grown.Probe(entry.id, HashOfId(entry.id))] = entry;
  }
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
    for (size_t slot = 0; slot < index.capacity; ++slot) {
      if (index[slot].record != 0) orphans_.push_back(index[slot].record);
    }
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

absl::StatusOr<float*> RecordMap::Insert(uint64_t id) {
  GW_ASSIGN_OR_RETURN(const auto found, FindOrInsert(id));
  return found.first;
}

absl::StatusOr<std::pair<float*, bool>> RecordMap::FindOrInsert(uint64_t id) {
  const uint64_t hash = HashOfId(id);
  Index& index = OwnIndexOf(BucketOfHash(hash));
  Entry* entry = index.capacity == 0 ? nullptr : &index[index.Probe(id, hash)];
  if (entry != nullptr && entry->record != 0) return std::pair(Record(entry->record), false);
  if (entry == nullptr || index.size + 1 > index.capacity * kFullest) {
    GW_RETURN_IF_ERROR(Reserve(BucketOfHash(hash), index.size + 1));
    entry = &index[index.Probe(id, hash)];
  }
  GW_ASSIGN_OR_RETURN(const uint32_t number, NewRecord());
  *entry = {id, number};
  ++index.size;
  return std::pair(Record(number), true);
}

void RecordMap::Erase(uint64_t id) {
  const uint64_t hash = HashOfId(id);
  Index& index = OwnIndexOf(BucketOfHash(hash));
  size_t hole = index.Probe(id, hash);
  const uint32_t number = index[hole].record;
  GW_CHECK(number != 0);
  std::memcpy(Record(number), &spare_, sizeof spare_);
  spare_ = number;
  ++erasures_;
  // Each later entry of the run moves into the hole, unless its home is past it.
  for (size_t slot = index.After(hole); index[slot].record != 0; slot = index.After(slot)) {
    const size_t home = index.Home(HashOfId(index[slot].id));
    if (hole < slot ? home > hole && home <= slot : home > hole || home <= slot) continue;
    index[hole] = index[slot];
    hole = slot;
  }
  index[hole] = {};
  --index.size;
}

void RecordMap::EraseBucket(uint32_t bucket) {
  if (size(bucket) == 0) return;
  erasures_ += size(bucket);
  erased_.push_back(std::exchange(OwnIndexOf(bucket), {}));
}

void RecordMap::ForEach(uint32_t bucket, Visit visit) const {
  const Index& index = IndexOf(bucket);
  for (size_t slot = 0; slot < index.capacity; ++slot) {
    if (index[slot].record != 0) visit(index[slot].id, Record(index[slot].record));
  }
}

}  // namespace gradwire
