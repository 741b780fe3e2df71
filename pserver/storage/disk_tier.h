#pragma once

#include <future>
#include <map>

#include "absl/time/time.h"
#include "common/base/thread_pool.h"
#include "pserver/storage/row_cache.h"
#include "pserver/storage/row_store.h"

namespace gradwire {

// The rows of a partition's tables under --table_dir: the hot ones in memory, within one budget,
// and the others on disk. The disk is only an extension of memory, and nothing there outlasts the
// process. It is for one thread at a time, and writes on a thread of its own.
class DiskTier {
 public:
  DiskTier(std::string folder, uint64_t budget);

  // The store of a table whose rows have `size` floats. It must not outlive the tier.
  std::unique_ptr<RowStore> NewStore(uint32_t table, size_t size);

  // Evicts rows until the rest are within the budget. After an error, every later call fails too.
  // If a write has been under way for longer than `patience`, it gives up, and the caller must
  // AwaitLateWrite before it adds many more rows.
  absl::Status MakeRoom(absl::Duration patience);
  // Makes `reads` wait for that write, if there is one.
  void AwaitLateWrite(DiskReads& reads) const;

 private:
  class Store;

  uint64_t BytesIn(RowCache::Queue queue) const;
  // Waits for the spill that is under way, if one is.
  absl::Status EndSpill();

  const std::string folder_;
  // How much memory one eviction frees, and how much the caches may keep beside its buffers.
  const size_t batch_bytes_;
  const uint64_t cache_bytes_;
  absl::Status status_;
  uint64_t clock_ = 0;
  // By the size of their rows.
  std::map<size_t, RowCache> caches_;
  RowCache* spilling_ = nullptr;
  std::shared_ptr<RowCache::Spill> spill_;
  std::shared_future<absl::Status> spilled_;
  std::chrono::steady_clock::time_point spill_begun_;
  bool is_late_ = false;
  ThreadPool writer_{1};
};

}  // namespace gradwire
