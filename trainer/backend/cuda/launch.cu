#include "trainer/backend/cuda/launch.h"

namespace gradwire::cuda {

// As a grid constant, the argument's arrays can be indexed without a copy for each thread. Two
// blocks must fit on a multiprocessor, which caps a thread at 128 registers.
template <typename Grid>
__global__ void __launch_bounds__(kThreads, 2) Run(const __grid_constant__ Grid grid) {
  if constexpr (HasShared<Grid>) {
    __shared__ typename Grid::Shared shared;
    grid.Run(blockIdx.x, threadIdx.x, shared);
    __syncthreads();
    grid.Finish(blockIdx.x, threadIdx.x, shared);
  } else {
    grid.Run(blockIdx.x, threadIdx.x);
  }
}

template <typename Grid>
cudaError_t Launch(cudaStream_t stream, const Grid& grid, size_t) {
  if (grid.blocks() > INT32_MAX) return cudaErrorInvalidConfiguration;
  Run<<<grid.blocks(), kThreads, 0, stream>>>(grid);
  return cudaGetLastError();
}

GW_INSTANTIATE_LAUNCHES;

}  // namespace gradwire::cuda
