#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/tensor/buffer_pool.h"
#include "pserver/storage/stripes.h"

namespace gradwire {

// Records of one size by id, at about 17 bytes more for each.
//
// Each bucket has an index of its own, which is a hash table of groups of ten ids. It grows by a
// quarter, and each at other sizes than the rest, so the rehashing is spread evenly over the
// insertions. Indexes and records lie in pages of a pool, so a record never moves and growth leaves
// no holes.
//
// A map with few records is small: a bucket gets its index with its first record, and the pages of
// records begin small and double up to their full size.
class RecordMap {
 public:
  // `size` is in floats. The buckets of a stripe share one index, so a call that names a bucket
  // deals with them all.
  RecordMap(size_t size, BufferPool pool, Stripes stripes = {});

  // Null if there is none.
  float* Find(uint64_t id) const;
  // The same for many, with their cache misses overlapped.
  void Find(absl::Span<const uint64_t> ids, float** records) const;
  // The id's record. If it had none, that is a new one, whose contents are undefined.
  absl::StatusOr<float*> FindOrInsert(uint64_t id);
  void Erase(uint64_t id);
  // Erases all of a bucket's records, without touching their memory.
  void EraseBucket(uint32_t bucket);
  // Makes room in a bucket's index for this many records in all.
  absl::Status Reserve(uint32_t bucket, size_t records);

  // In no particular order.
  using Visit = absl::FunctionRef<void(uint64_t id, const float* record)>;
  void ForEach(uint32_t bucket, Visit visit) const;

  size_t size(uint32_t bucket) const { return IndexOf(bucket).size; }
  const Stripes& stripes() const { return stripes_; }
  uint64_t bytes() const { return bytes_; }
  // While this stays the same, what Find gave is still there.
  uint64_t erasures() const { return erasures_; }

 private:
  // Two cache lines of an index. An id lies in the group that its hash names, or if that was full,
  // in the next one that had room.
  struct Group {
    static constexpr size_t kSlots = 10;

    // The number of the id's record, or 0 if the id is not here.
    uint32_t NumberOf(uint64_t id) const;
    // Whether an id with this hash may have found the group full, and gone on to a later one.
    bool MayHavePassed(uint64_t hash) const { return (passer_bits & PasserBit(hash)) != 0; }
    static uint16_t PasserBit(uint64_t hash) { return 1 << (hash >> 32 & 15); }

    // The first `size` slots are in use. Records are numbered from 1, and a free slot has 0.
    uint64_t ids[kSlots];
    uint32_t numbers[kSlots];
    uint16_t size;
    // The PasserBit of each id that has passed, and how many of those ids are still in the index.
    uint16_t passer_bits;
    uint32_t passers;
  };
  static_assert(sizeof(Group) == 128);

  struct Index {
    static constexpr size_t kPageGroups = 256;

    Group& operator[](size_t group) const {
      if (only_page != nullptr) return only_page[group];
      return reinterpret_cast<Group*>(pages[group / kPageGroups].get())[group % kPageGroups];
    }
    size_t Home(uint64_t hash) const { return (hash & UINT32_MAX) * groups >> 32; }
    size_t After(size_t group) const { return group + 1 == groups ? 0 : group + 1; }
    size_t bytes() const { return sizeof(Group) * groups; }

    // The number of the id's record, or 0 if it has none.
    uint32_t NumberOf(uint64_t id, uint64_t hash) const;
    // The id is not in the index, which has room for it.
    void Add(uint64_t id, uint64_t hash, uint32_t number);
    // The id is in the index. Returns its record's number.
    uint32_t Remove(uint64_t id, uint64_t hash);
    // Calls `visit(id, number)` for each.
    template <typename Callback>
    void ForEach(Callback visit) const;

    // It is set if there is just one page, and spares a search one cache miss.
    Group* only_page = nullptr;
    uint32_t groups = 0;
    uint32_t size = 0;
    std::vector<Floats> pages;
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
  const Stripes stripes_;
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
