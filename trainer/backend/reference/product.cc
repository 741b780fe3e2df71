#include "trainer/backend/reference/kernels.h"

namespace gradwire::reference {

void Run(const ProductOp& op, const KernelArgs& args) {
  const auto [batches, m, n, k, transpose_a, transpose_b, has_bias, activation] = op;
  for (int64_t y = 0; y < batches * m * n; ++y) {
    const int64_t batch = y / n / m, row = y / n % m, column = y % n;
    const float *a = args.in(0) + batch * m * k, *b = args.in(1) + batch * k * n;
    double sum = has_bias ? args.in(2)[column] : 0;
    for (int64_t i = 0; i < k; ++i) {
      sum += double{a[transpose_a ? i * m + row : row * k + i]} *
             b[transpose_b ? column * k + i : i * n + column];
    }
    args.out()[y] = activation ? activation->Of(sum) : sum;
  }
}

}  // namespace gradwire::reference
