// What the kernels share.

#pragma once

#include <initializer_list>

#include "trainer/backend/cuda/launch.h"
#include "trainer/backend/cuda/plugin.h"
#include "trainer/backend/cuda/status.h"

namespace gradwire::cuda {

using Stream = Handle<cudaStream_t, cudaStreamDestroy>;

struct Device {
  // `bytes` is as for Launch.
  template <typename Grid>
  void Run(const Grid& grid, size_t bytes) {
    status.Update(GW_CUDA(Launch, stream, grid, bytes));
  }
  void Zero(void* memory, size_t bytes) {
    status.Update(GW_CUDA(cudaMemsetAsync, memory, 0, bytes, stream));
  }

  CudaOptions options;
  // All kernels run on it, the libraries' too.
  Stream stream;
  Handle<cublasHandle_t, cublasDestroy> cublas;
  Handle<cudnnHandle_t, cudnnDestroy> cudnn;
  // The first error of any work.
  absl::Status status;
};

inline Input InputOf(const KernelArgs& args, size_t index) {
  return {args.inputs[index], args.signature->inputs[index].type};
}
inline Output OutputOf(const KernelArgs& args, size_t index = 0) {
  return {args.outputs[index], args.signature->outputs[index].type};
}

// Calls `use` with the widest Access for these tensors, whose rows all begin at multiples of `run`
// elements. An absent tensor does not count.
template <typename Use>
auto WithAccess(int64_t run, std::initializer_list<Contents> tensors, const Use& use) {
  const auto all = [&](DType type) {
    return std::all_of(tensors.begin(), tensors.end(), [&](const Contents& tensor) {
      return tensor.count == 0 || tensor.type == type;
    });
  };
  if (run % 8 == 0 && all(DType::kBFloat16)) return use(Uniform<BFloat16>());
  if (run % 4 == 0 && all(DType::kFloat32)) return use(Uniform<float>());
  return run % 4 == 0 ? use(Mixed<4>()) : use(Mixed<1>());
}

}  // namespace gradwire::cuda
