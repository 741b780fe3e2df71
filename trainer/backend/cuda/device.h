// What the kernels share.

#pragma once

#include "trainer/backend/cuda/launch.h"
#include "trainer/backend/cuda/plugin.h"
#include "trainer/backend/cuda/status.h"

namespace gradwire::cuda {

using Stream = Handle<cudaStream_t, cudaStreamDestroy>;

struct Device {
  template <typename Body>
  void Run(int64_t count, const Body& body) {
    status.Update(GW_CUDA(Launch, stream, Geometry(count), body));
  }
  void Zero(float* values, int64_t count) {
    status.Update(GW_CUDA(cudaMemsetAsync, values, 0, count * sizeof(float), stream));
  }

  CudaOptions options;
  // All kernels run on it, the libraries' too.
  Stream stream;
  Handle<cublasHandle_t, cublasDestroy> cublas;
  Handle<cudnnHandle_t, cudnnDestroy> cudnn;
  // The first error of any work.
  absl::Status status;
};

// Reduces along the middle axis in levels, whose order depends only on the shape.
class Reduction {
 public:
  explicit Reduction(Around axis);

  // In floats.
  size_t scratch() const { return scratch_; }
  // Returns [outer, inner] results, which lie in `scratch`.
  const Pair* Run(Device& device, Reduce::Source source, float* scratch) const;

 private:
  Around axis_;
  size_t scratch_ = 0;
};

}  // namespace gradwire::cuda
