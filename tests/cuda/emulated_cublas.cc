#include <cublas_v2.h>

#include <algorithm>
#include <vector>

#include "common/base/status.h"
#include "common/tensor/half.h"
#include "tests/cuda/emulator.h"

// Fortran's, with the lengths of the two strings last.
extern "C" void sgemm_(const char* transpose_a, const char* transpose_b, const int* m, const int* n,
                       const int* k, const float* alpha, const float* a, const int* lda,
                       const float* b, const int* ldb, const float* beta, float* c, const int* ldc,
                       size_t, size_t);

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasMath_t mode = CUBLAS_DEFAULT_MATH;
};

using namespace gradwire::emulator;
using gradwire::BFloat16;

namespace {

size_t SizeOf(cudaDataType type) { return type == CUDA_R_16BF ? sizeof(BFloat16) : sizeof(float); }

// The floats of a matrix that begins at element `first`, and spans `count`.
std::vector<float> Widen(const void* data, cudaDataType type, int64_t first, int64_t count) {
  std::vector<float> floats(count);
  for (int64_t i = 0; i < count; ++i) {
    floats[i] = type == CUDA_R_16BF ? float{static_cast<const BFloat16*>(data)[first + i]}
                                    : static_cast<const float*>(data)[first + i];
  }
  return floats;
}

}  // namespace

const char* cublasGetStatusString(cublasStatus_t) { return "an invalid value"; }

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->mode = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a,
                                          cublasOperation_t op_b, int m, int n, int k,
                                          const void* alpha, const void* a, cudaDataType a_type,
                                          int lda, long long stride_a, const void* b,
                                          cudaDataType b_type, int ldb, long long stride_b,
                                          const void* beta, void* c, cudaDataType c_type, int ldc,
                                          long long stride_c, int batches,
                                          cublasComputeType_t compute, cublasGemmAlgo_t) {
  const bool plain_a = op_a == CUBLAS_OP_N, plain_b = op_b == CUBLAS_OP_N;
  if (lda < (plain_a ? m : k) || ldb < (plain_b ? k : n) || ldc < m)
    return CUBLAS_STATUS_INVALID_VALUE;
  // Factors of bf16 give bf16 or float32, and those of float32 give float32, perhaps through TF32.
  const bool halves = a_type == CUDA_R_16BF, tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  if (a_type != b_type || (c_type != CUDA_R_32F && c_type != a_type) ||
      (compute != CUBLAS_COMPUTE_32F && (halves || !tf32)))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  GW_CHECK(handle->mode == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
  CheckOnDevice({a, b, c}, SizeOf(a_type));
  observations().tf32 |= tf32;
  Enqueue(handle->stream, [=, alpha = *static_cast<const float*>(alpha),
                           beta = *static_cast<const float*>(beta)] {
    for (int i = 0; i < batches; ++i) {
      const auto left = Widen(a, a_type, i * stride_a, int64_t{lda} * (plain_a ? k : m));
      const auto right = Widen(b, b_type, i * stride_b, int64_t{ldb} * (plain_b ? n : k));
      auto result = Widen(c, c_type, i * stride_c, int64_t{ldc} * n);
      sgemm_(plain_a ? "N" : "T", plain_b ? "N" : "T", &m, &n, &k, &alpha, left.data(), &lda,
             right.data(), &ldb, &beta, result.data(), &ldc, 1, 1);
      if (c_type == CUDA_R_32F) {
        std::copy(result.begin(), result.end(), static_cast<float*>(c) + i * stride_c);
      } else {
        std::transform(result.begin(), result.end(), static_cast<BFloat16*>(c) + i * stride_c,
                       [](float sum) { return BFloat16(sum); });
      }
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}
