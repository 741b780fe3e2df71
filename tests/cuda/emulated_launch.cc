// Our own kernels, run on the host.

#include <cstring>
#include <memory>

#include "common/base/status.h"
#include "tests/cuda/emulator.h"
#include "trainer/backend/cuda/launch.h"

namespace gradwire::cuda {
namespace {

// CUDA promises no order among blocks or threads, so these go from the last to the first.
template <typename Grid>
void RunBlock(const Grid& grid, unsigned block) {
  if constexpr (HasShared<Grid>) {
    static typename Grid::Shared shared;
    static_assert(sizeof shared <= 48 << 10);
    std::memset(&shared, 0xff, sizeof shared);
    for (unsigned thread = kThreads; thread-- > 0;) grid.Run(block, thread, shared);
    for (unsigned thread = kThreads; thread-- > 0;) grid.Finish(block, thread, shared);
  } else {
    for (unsigned thread = kThreads; thread-- > 0;) grid.Run(block, thread);
  }
}

}  // namespace

template <typename Grid>
cudaError_t Launch(cudaStream_t stream, const Grid& grid, size_t bytes) {
  static_assert(std::is_trivially_copyable_v<Grid> && sizeof(Grid) <= 4096);
  GW_CHECK(grid.blocks() > 0 && grid.blocks() <= INT32_MAX);
  emulator::observations().kernel_bytes += bytes;
  if (++emulator::observations().launches == emulator::settings().failing_launch) {
    return cudaErrorLaunchFailure;
  }
  emulator::Enqueue(stream, [grid] {
    for (unsigned block = grid.blocks(); block-- > 0;) RunBlock(grid, block);
  });
  return cudaSuccess;
}

GW_INSTANTIATE_LAUNCHES;

}  // namespace gradwire::cuda
