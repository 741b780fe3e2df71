#include "trainer/backend/cuda/launch.h"

namespace gradwire::cuda {

template <typename Body>
__global__ void __launch_bounds__(Geometry::kThreads) Run(const Geometry geometry, const Body body) {
  geometry.RunThread(body, blockIdx.x, threadIdx.x);
}

template <typename Body>
cudaError_t Launch(cudaStream_t stream, Geometry geometry, const Body& body) {
  Run<<<geometry.blocks, Geometry::kThreads, 0, stream>>>(geometry, body);
  return cudaGetLastError();
}

GW_INSTANTIATE_LAUNCHES;

}  // namespace gradwire::cuda
