#include "common/tensor/buffer_pool.h"

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "common/base/mutex.h"

namespace gradwire {

struct BufferPool::State {
  absl::StatusOr<float*> Take(size_t count) {
    constexpr size_t kFirstSlab = 256 << 10, kLargestSlab = 16 << 20;
    MutexLock lock(mutex);
    if (std::vector<float*>& spare = free[count]; !spare.empty()) {
      float* buffer = spare.back();
      spare.pop_back();
      return buffer;
    }
    if (count > room) {
      slab_size = std::clamp(8 * slab_size, kFirstSlab, kLargestSlab);
      const size_t size = std::max(slab_size, count);
      GW_ASSIGN_OR_RETURN(Floats slab, AllocateHost(size));
      next = slab.get();
      room = size;
      slabs.push_back(std::move(slab));
    }
    room -= count;
    return std::exchange(next, next + count);
  }

  void GiveBack(float* buffer, size_t count) {
    MutexLock lock(mutex);
    free[count].push_back(buffer);
  }

  Mutex mutex;
  std::unordered_map<size_t, std::vector<float*>> free ABSL_GUARDED_BY(mutex);
  std::vector<Floats> slabs ABSL_GUARDED_BY(mutex);
  size_t slab_size ABSL_GUARDED_BY(mutex) = 0;
  float* next ABSL_GUARDED_BY(mutex) = nullptr;
  size_t room ABSL_GUARDED_BY(mutex) = 0;
};

BufferPool::BufferPool() : state_(std::make_shared<State>()) {}

absl::StatusOr<Floats> BufferPool::Take(size_t count) {
  count = AlignedCount(count);
  GW_ASSIGN_OR_RETURN(float* buffer, state_->Take(count));
  return Floats(buffer, [state = state_, count](float* used) { state->GiveBack(used, count); });
}

}  // namespace gradwire
