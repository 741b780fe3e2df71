#include <algorithm>

#include "trainer/backend/cuda/kernels.h"

namespace gradwire::cuda {

// cuBLAS is column-major, so it sees each of our matrices transposed. It is asked for
// transpose(y) = transpose(b) * transpose(a), and a leading dimension is a stored row's length.
Made MakeKernel(Device& device, const ProductOp& op) {
  if (std::max({op.batches, op.m, op.n, op.k}) > INT32_MAX) {
    return Exhausted("cuBLAS takes matrices of at most 2^31 rows or columns");
  }
  return PlainKernel(op, [&device](const ProductOp& op, const KernelArgs& args) {
    const auto [batches, m, n, k, transpose_a, transpose_b, has_bias] = op;
    // They are read during the call. With a factor of 0, y need not hold numbers.
    const float one = 1, zero = 0;
    device.status.Update(GW_CUDA(
        cublasSgemmStridedBatched, device.cublas, transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
        transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, n, m, k, &one, args.in(1), transpose_b ? k : n,
        k * n, args.in(0), transpose_a ? m : k, m * k, &zero, args.out(), n, m * n, batches));
    if (has_bias) device.Run(batches * m * n, AddBias{n, args.in(2), args.out()});
  });
}

}  // namespace gradwire::cuda
