#include "trainer/backend/cuda/status.h"

namespace gradwire::cuda {

absl::Status ToStatus(cudaError_t code, const char* call) {
  if (code == cudaSuccess) return absl::OkStatus();
  // Otherwise the next launch would report it again.
  cudaGetLastError();
  const std::string text = absl::StrCat(call, ": ", cudaGetErrorString(code));
  if (code == cudaErrorNoKernelImageForDevice || code == cudaErrorUnsupportedPtxVersion)
    return Refused(text);
  return code == cudaErrorMemoryAllocation ? Exhausted(text) : absl::InternalError(text);
}

absl::Status ToStatus(cublasStatus_t code, const char* call) {
  if (code == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(call, ": ", cublasGetStatusString(code)));
}

absl::Status ToStatus(cudnnStatus_t code, const char* call) {
  if (code == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  char reason[512] = {};
  cudnnGetLastErrorString(reason, sizeof reason);
  return absl::InternalError(absl::StrCat(call, ": ", cudnnGetErrorString(code), " ", reason));
}

}  // namespace gradwire::cuda
