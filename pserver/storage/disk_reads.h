#pragma once

#include <functional>
#include <future>
#include <vector>

#include "common/base/raw_vector.h"
#include "pserver/storage/scratch_file.h"

namespace gradwire {

// What a row begins with, on disk and in the cache. Its contents follow.
struct __attribute__((packed, aligned(4), may_alias)) RowHeader {
  // The word in the row's record that says where the row is. It is null if the row is gone.
  float* handle;
  // Rows are written in this order, which is by table and then by bucket.
  uint32_t order : 29;
  // In the cache: it has been fetched for a trainer's read that is still to come.
  uint32_t ahead : 1;
  // In the cache: how many more times the row is spared from eviction.
  uint32_t uses : 2;
  // On disk, the row's checksum. In the cache, the slot of its copy on disk, if that is current.
  uint32_t link;

  float* contents() { return reinterpret_cast<float*>(this + 1); }
  const float* contents() const { return reinterpret_cast<const float*>(this + 1); }
  // The checksum of a row of this many bytes, header and all.
  uint32_t Checksum(size_t bytes, uint64_t seed) const;
};
static_assert(sizeof(RowHeader) == 16);

// The rows that some call has found to be on disk, and what is to be done with them. They are read
// as they were when they were added, whatever happens to their tables meanwhile.
class DiskReads {
 public:
  struct Place {
    const ScratchFile* file = nullptr;
    uint64_t offset = 0;
    uint32_t bytes = 0;
    uint64_t seed = 0;
    // The row in memory, if its write is still under way.
    const char* unwritten = nullptr;
  };

  // Returns the row's position among those that have been added.
  size_t Add(const Place& place);
  // `owner` lives for as long as this does.
  void Keep(std::shared_ptr<const void> owner) { owners_.push_back(std::move(owner)); }
  void Then(std::function<void(const DiskReads&)> use) { uses_.push_back(std::move(use)); }

  // Read first waits for this write, and fails if that does.
  void After(std::shared_future<absl::Status> write) { write_ = std::move(write); }

  // Whether Read has nothing to do.
  bool empty() const { return starts_.empty() && !write_.valid(); }
  size_t size() const { return starts_.size(); }

  // Reads the rows. Any thread may call this.
  absl::Status Read();
  // These two follow a Read that has succeeded. Deliver calls what Then was given.
  const RowHeader& operator[](size_t position) const {
    return *reinterpret_cast<const RowHeader*>(&rows_[starts_[position]]);
  }
  void Deliver() const;

  absl::Status ReadAndDeliver();

 private:
  struct Request : Place {
    size_t start = 0;
  };

  // Reads some of these requests from the first on, and returns how many.
  absl::StatusOr<size_t> ReadSome(absl::Span<const Request> requests, char* buffer, size_t room);

  std::shared_future<absl::Status> write_;
  std::vector<Request> requests_;
  // The rows, one after another, and where each begins.
  RawVector<char> rows_;
  std::vector<size_t> starts_;
  std::vector<std::shared_ptr<const void>> owners_;
  std::vector<std::function<void(const DiskReads&)>> uses_;
};

}  // namespace gradwire
