#include "common/tensor/host_memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "common/base/machine.h"
#include "common/base/report.h"

namespace gradwire {

absl::StatusOr<Floats> AllocateHost(size_t count) {
  const size_t bytes = AlignedCount(std::max<size_t>(count, 1)) * sizeof(float);
  if (bytes < kHugePage) {
    void* memory = std::aligned_alloc(64, bytes);
    if (memory == nullptr) return Exhausted("out of memory");
    return Floats(static_cast<float*>(std::memset(memory, 0, bytes)), std::free);
  }

  // The kernel may promise more than it has, and kill the process later.
  static const uint64_t usable = UsableMemoryBytes();
  const size_t mapped = bytes + kHugePage;
  void* memory = bytes > usable ? MAP_FAILED
                                : mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    return Exhausted("cannot allocate ", FormatBytes(bytes), " on a machine with ",
                     FormatBytes(usable), " of memory");
  }
  madvise(memory, mapped, MADV_HUGEPAGE);
  void* aligned = memory;
  size_t room = mapped;
  std::align(kHugePage, bytes, aligned, room);
  return Floats(static_cast<float*>(aligned), [memory, mapped](float*) { munmap(memory, mapped); });
}

}  // namespace gradwire
