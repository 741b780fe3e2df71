// Errors and handles of NVIDIA's libraries.

#pragma once

#include <cublas_v2.h>
#include <cudnn.h>

#include "common/base/status.h"

namespace gradwire::cuda {

// OK, or an error that names the call.
absl::Status ToStatus(cudaError_t code, const char* call);
absl::Status ToStatus(cublasStatus_t code, const char* call);
absl::Status ToStatus(cudnnStatus_t code, const char* call);
#define GW_CUDA(function, ...) ::gradwire::cuda::ToStatus(function(__VA_ARGS__), #function)

// Owns a handle such as a cudaStream_t. Nothing can be done about a failure to destroy one.
template <typename T, auto kDestroy>
class Handle {
 public:
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (handle_ != nullptr) kDestroy(handle_);
  }

  // For the call that creates it.
  T* out() { return &handle_; }
  operator T() const { return handle_; }  // NOLINT: it stands for the handle.

 private:
  T handle_ = nullptr;
};

}  // namespace gradwire::cuda
