#include <algorithm>

#include "trainer/backend/cuda/kernels.h"

namespace gradwire::cuda {
namespace {

cudaDataType CudaTypeOf(DType type) { return type == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_32F; }

// cuBLAS is column-major, so it sees each of our matrices transposed. It is asked for
// transpose(y) = transpose(b) * transpose(a), and a leading dimension is a stored row's length.
void Multiply(Device& device, const ProductOp& op, Input a, Input b, Output y) {
  const auto& [batches, m, n, k, transpose_a, transpose_b, has_bias, activation] = op;
  const bool tf32 = device.options.tf32 && a.type == DType::kFloat32;
  // They are read during the call. With a factor of 0, y need not hold numbers.
  const float one = 1, zero = 0;
  device.status.Update(
      GW_CUDA(cublasGemmStridedBatchedEx, device.cublas, transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
              transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, n, m, k, &one, b.data, CudaTypeOf(b.type),
              transpose_b ? k : n, k * n, a.data, CudaTypeOf(a.type), transpose_a ? m : k, m * k,
              &zero, y.data, CudaTypeOf(y.type), n, m * n, batches,
              tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

}  // namespace

Made MakeKernel(Device& device, const ProductOp& op, const Signature& signature) {
  if (std::max({op.batches, op.m, op.n, op.k}) > INT32_MAX) {
    return Exhausted("cuBLAS takes matrices of at most 2^31 rows or columns");
  }
  // A bf16 result with a bias or an activation goes through float32, so that it is rounded once.
  const Contents& result = signature.outputs[0];
  const bool staged = result.type == DType::kBFloat16 && (op.has_bias || op.activation);
  const auto run = [&device, staged](const ProductOp& op, const KernelArgs& args) {
    const Output y = staged ? Output{args.scratch} : OutputOf(args);
    Multiply(device, op, InputOf(args, 0), InputOf(args, 1), y);
    RunEpilogue(device,
                {op.batches * op.m, op.n, op.has_bias ? args.in(2) : nullptr, op.activation},
                {y.data, y.type}, OutputOf(args));
  };
  return PlainKernel(op, run, {staged ? size_t(result.count) : 0}, {"cuBLAS"});
}

}  // namespace gradwire::cuda
