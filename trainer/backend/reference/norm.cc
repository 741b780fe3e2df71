#include <algorithm>

#include "trainer/backend/reference/kernels.h"

namespace gradwire::reference {

void Run(const NormalizeOp& op, const KernelArgs& args) {
  for (int64_t first = 0; first < op.rows * op.width; first += op.width) {
    const float *dy = args.in(0) + first, *x = args.in(op.backward ? 1 : 0) + first;
    double sum = 0, squares = 0, dy_sum = 0, dy_x_sum = 0;
    for (int64_t i = 0; i < op.width; ++i) {
      sum += x[i];
      squares += double{x[i]} * x[i];
      dy_sum += dy[i];
      dy_x_sum += double{dy[i]} * x[i];
    }
    const Moments m(sum, squares, op.width, op.epsilon);
    const double along = m.ScaleGradient(dy_sum, dy_x_sum);
    for (int64_t i = 0; i < op.width; ++i) {
      const double y = (x[i] - m.mean) * m.inverse;
      args.out()[first + i] =
          op.backward ? m.inverse * (dy[i] - (dy_sum + y * along) / m.count) : y;
    }
  }
}

void Run(const SoftmaxOp& op, const KernelArgs& args) {
  const auto [outer, size, inner] = op.axis;
  for (int64_t line = 0; line < outer * inner; ++line) {
    const int64_t first = line / inner * size * inner + line % inner, end = first + size * inner;
    double sum = 0;
    if (op.backward) {
      const float *dy = args.in(0), *y = args.in(1);
      for (int64_t i = first; i < end; i += inner) sum += op.log ? dy[i] : double{dy[i]} * y[i];
      for (int64_t i = first; i < end; i += inner) {
        args.out()[i] = op.log ? dy[i] - std::exp(double{y[i]}) * sum : y[i] * (dy[i] - sum);
      }
      continue;
    }
    const float* x = args.in(0);
    double top = x[first];
    for (int64_t i = first; i < end; i += inner) top = std::max<double>(top, x[i]);
    for (int64_t i = first; i < end; i += inner) sum += std::exp(x[i] - top);
    for (int64_t i = first; i < end; i += inner) {
      args.out()[i] = op.log ? x[i] - top - std::log(sum) : std::exp(x[i] - top) / sum;
    }
  }
}

}  // namespace gradwire::reference
