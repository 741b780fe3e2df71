#include <cublas_v2.h>

#include "common/base/status.h"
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

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t op_a,
                                         cublasOperation_t op_b, int m, int n, int k,
                                         const float* alpha, const float* a, int lda,
                                         long long stride_a, const float* b, int ldb,
                                         long long stride_b, const float* beta, float* c, int ldc,
                                         long long stride_c, int batches) {
  const bool plain_a = op_a == CUBLAS_OP_N, plain_b = op_b == CUBLAS_OP_N;
  if (lda < (plain_a ? m : k) || ldb < (plain_b ? k : n) || ldc < m)
    return CUBLAS_STATUS_INVALID_VALUE;
  CheckOnDevice({a, b, c}, sizeof(float));
  observations().tf32 |= handle->mode == CUBLAS_TF32_TENSOR_OP_MATH;
  Enqueue(handle->stream, [=, alpha = *alpha, beta = *beta] {
    for (int i = 0; i < batches; ++i) {
      sgemm_(plain_a ? "N" : "T", plain_b ? "N" : "T", &m, &n, &k, &alpha, a + i * stride_a, &lda,
             b + i * stride_b, &ldb, &beta, c + i * stride_c, &ldc, 1, 1);
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}
