#include "common/tensor/buffer_pool.h"

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "common/base/mutex.h"
#include "common/tensor/shareable_memory.h"

namespace gradwire {

struct BufferPool::State {
  absl::StatusOr<float*> Take(size_t count) {
    MutexLock lock(mutex);
    if (std::vector<float*>& spare = free[count]; !spare.empty()) {
      float* buffer = spare.back();
      spare.pop_back();
      return buffer;
    }
    if (count > room) GW_RETURN_IF_ERROR(AddSlab(count));
    if (kind == kShareable) CommitHugePages({next, count});
    room -= count;
    return std::exchange(next, next + count);
  }

  // A slab's pages take memory only once they are used. Each shareable slab takes a descriptor, and
  // a mapping in each peer, so those go on growing.
  absl::Status AddSlab(size_t count) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    constexpr size_t kFirstSlab = 256 << 10, kLargeSlab = 16 << 20;
    const size_t largest = std::max(kLargeSlab, kind == kShareable ? total / 4 : 0);
    slab_size = std::clamp(8 * slab_size, kFirstSlab, largest);
    const size_t size = std::max(slab_size, count);
    GW_ASSIGN_OR_RETURN(Floats slab,
                        kind == kShareable ? AllocateShareable(size) : AllocateHost(size));
    next = slab.get();
    room = size;
    total += size;
    slabs.push_back(std::move(slab));
    return absl::OkStatus();
  }

  void GiveBack(float* buffer, size_t count) {
    MutexLock lock(mutex);
    free[count].push_back(buffer);
  }

  const Kind kind;
  Mutex mutex;
  std::unordered_map<size_t, std::vector<float*>> free ABSL_GUARDED_BY(mutex);
  std::vector<Floats> slabs ABSL_GUARDED_BY(mutex);
  size_t slab_size ABSL_GUARDED_BY(mutex) = 0;
  size_t total ABSL_GUARDED_BY(mutex) = 0;
  float* next ABSL_GUARDED_BY(mutex) = nullptr;
  size_t room ABSL_GUARDED_BY(mutex) = 0;
};

BufferPool::BufferPool(Kind kind) : state_(new State{kind}) {}

absl::StatusOr<Floats> BufferPool::Take(size_t count) {
  count = AlignedCount(count);
  GW_ASSIGN_OR_RETURN(float* buffer, state_->Take(count));
  return Floats(buffer, [state = state_, count](float* used) { state->GiveBack(used, count); });
}

}  // namespace gradwire
