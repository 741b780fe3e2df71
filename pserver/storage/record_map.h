#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/rows/buckets.h"
#include "common/tensor/buffer_pool.h"

namespace gradwire {

// Records of one size by id, at about 17 bytes more for each.
//
// Each bucket has an index of its own, with linear probing. It grows by a quarter, and each at
// other sizes than the rest, so the rehashing is spread evenly over the insertions. Indexes and
// records lie in pages of a pool, so a record never moves and growth leaves no holes.
//
// A map with few records is small: a bucket gets its index with its first record, and the pages of
// records begin small and double up to their full size.
class RecordMap {
 public:
  // `size` is in floats.
  RecordMap(size_t size, BufferPool pool);

  // Null if there is none.
  float* Find(uint64_t id) const;
  // The same for many, with their cache misses overlapped.
  void Find(absl::Span<const uint64_t> ids, float** records) const;
  // Of an id that has none. Its contents are undefined.
  absl::StatusOr<float*> Insert(uint64_t id);
  // The id's record, which is inserted if there is none. The flag says whether it was.
  absl::StatusOr<std::pair<float*, bool>> FindOrInsert(uint64_t id);
  void Erase(uint64_t id);
  // Erases all of a bucket's records, without touching their memory.
  void EraseBucket(uint32_t bucket);
  // Makes room in a bucket's index for this many records in all.
  absl::Status Reserve(uint32_t bucket, size_t records);

  // In no particular order.
  using Visit = absl::FunctionRef<void(uint64_t id, const float* record)>;
  void ForEach(uint32_t bucket, Visit visit) const;

  size_t size(uint32_t bucket) const { return IndexOf(bucket).size; }
  uint64_t bytes() const { return bytes_; }
  // While this stays the same, what Find gave is still there.
  uint64_t erasures() const { return erasures_; }

 private:
  struct __attribute__((packed, aligned(4))) Entry {
    uint64_t id;
    // From 1, and 0 if the entry is free.
    uint32_t record;
  };

  struct Index {
    static constexpr size_t kPageEntries = 4096;

    Entry& operator[](size_t slot) const {
      if (only_page != nullptr) return only_page[slot];
      return reinterpret_cast<Entry*>(pages[slot / kPageEntries].get())[slot % kPageEntries];
    }
    size_t Home(uint64_t hash) const { return (hash & UINT32_MAX) * capacity >> 32; }
    size_t After(size_t slot) const { return slot + 1 == capacity ? 0 : slot + 1; }
    size_t bytes() const { return sizeof(Entry) * pages.size() * std::min(capacity, kPageEntries); }
    // The id's slot, or the free one that it would take. The capacity is not 0.
    size_t Probe(uint64_t id, uint64_t hash) const;

    std::vector<Floats> pages;
    // It is set if there is just one page, and spares a search one cache miss.
    Entry* only_page = nullptr;
    size_t capacity = 0;
    size_t size = 0;
  };

  const Index& IndexOf(uint32_t bucket) const { return indexes_[index_of_bucket_[bucket]]; }
  // Makes the bucket's own index if it has none, which may move the other indexes.
  Index& OwnIndexOf(uint32_t bucket);
  float* Record(uint32_t number) const;
  absl::Status AddPage();
  absl::StatusOr<uint32_t> NewRecord();

  const size_t record_size_;
  // A page has 2^page_bits_ record numbers. A small page uses only the first of them.
  const int page_bits_;
  BufferPool pool_;
  // The first index stays empty, and stands for all the buckets that have never had a record.
  std::vector<Index> indexes_;
  std::array<uint16_t, kBuckets> index_of_bucket_ = {};
  std::vector<Floats> pages_;
  // The highest record number that has been given out, and the highest of the last page.
  uint32_t last_used_ = 0;
  uint32_t last_in_page_ = 0;
  // The last record to be erased, which holds the number of the one before.
  uint32_t spare_ = 0;
  // The records of erased buckets that have not been used again. They stay in their old indexes
  // until they are needed, since a job waits while buckets are erased.
  std::vector<Index> erased_;
  std::vector<uint32_t> orphans_;
  uint64_t bytes_ = 0;
  uint64_t erasures_ = 0;
};

}  // namespace gradwire
