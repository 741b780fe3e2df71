#pragma once

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "common/base/thread_pool.h"

namespace gradwire {

// Spreads work on a list of rows over threads. No row's result may depend on another's, so that no
// bit depends on the number of threads.
struct RowThreads {
  // Calls `work` with ranges that together cover [0, rows), and waits.
  void ForRanges(size_t rows, absl::FunctionRef<void(size_t first, size_t count)> work) const {
    // Fewer rows take less time than waking a thread does.
    constexpr size_t kRangeRows = 2048;
    if (pool == nullptr || rows < 2 * kRangeRows) return work(0, rows);
    pool->ParallelFor((rows + kRangeRows - 1) / kRangeRows, [&](size_t range) {
      work(range * kRangeRows, std::min(kRangeRows, rows - range * kRangeRows));
    });
  }

  // With none, the caller does it all.
  ThreadPool* pool = nullptr;
};

}  // namespace gradwire
