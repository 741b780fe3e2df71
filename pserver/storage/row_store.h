#pragma once

#include <algorithm>

#include "proto/state.pb.h"
#include "pserver/storage/disk_reads.h"

namespace gradwire {

// Where a table keeps its rows' contents. Each id has a record in the table's RecordMap. This base
// class keeps the contents in that record, and the one of DiskTier keeps only a handle there.
//
// A pointer to contents is valid until DiskTier::MakeRoom. It is for one thread at a time.
class RowStore {
 public:
  // A scan neither counts as a use nor brings rows into memory. A read before an update, or ahead
  // of a trainer's, does the second. A trainer's read does both.
  enum Purpose { kScan, kBeforeUpdate, kAhead, kTrainer };
  // Gets a row's position and its contents.
  using Deliver = std::function<void(size_t, const float*)>;

  // `record_size` is how many floats it needs in each record.
  explicit RowStore(size_t record_size) : record_size_(record_size) {}
  virtual ~RowStore() = default;

  size_t record_size() const { return record_size_; }
  virtual bool uses_disk() const { return false; }

  // Gives a new record its contents, which are undefined.
  virtual absl::StatusOr<float*> Create(uint64_t /*id*/, float* record) { return record; }
  virtual void Destroy(const float* /*record*/) {}
  // Makes `copy` a record of the contents as they are now, for as long as a Lease is held. Returns
  // whether that record needs Destroy.
  virtual absl::StatusOr<bool> Copy(uint64_t /*id*/, const float* record, float* copy) {
    std::copy_n(record, record_size_, copy);
    return false;
  }
  virtual std::shared_ptr<const void> Lease() const { return nullptr; }

  // Replaces each record by its contents. One that is on disk becomes null, and is added to
  // `reads`, which will deliver it. Null stays null.
  virtual void Locate(absl::Span<float*> /*rows*/, Purpose /*purpose*/, DiskReads& /*reads*/,
                      const Deliver& /*deliver*/) {}
  // Replaces each record by its contents, which may then be changed. It waits for the disk if any
  // is there.
  virtual absl::Status Open(absl::Span<float*> /*rows*/) { return absl::OkStatus(); }

  // Adds what lies outside the records, of which the table has this many.
  virtual void AddTo(v1::TableCount& /*count*/, uint64_t /*records*/) const {}

 private:
  const size_t record_size_;
};

}  // namespace gradwire
