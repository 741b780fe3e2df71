#include <algorithm>

#include "trainer/backend/reference/kernels.h"

namespace gradwire::reference {

void Run(const ChannelSumsOp& op, const KernelArgs& args) {
  double* sums = args.out<double>();
  std::fill_n(sums, 2 * op.channels, 0.0);
  for (int64_t i = 0; i < op.rows * op.channels; ++i) {
    sums[i % op.channels] += args.in(0)[i];
    sums[op.channels + i % op.channels] += double{args.in(0)[i]} * args.in(1)[i];
  }
}

void Run(const BatchNormOp& op, const KernelArgs& args) {
  const int64_t channels = op.channels, count = op.rows * channels;
  const double* sums = args.in<double>(op.backward ? 2 : 1);
  for (int64_t c = 0; c < channels; ++c) {
    const Moments m(sums[c], sums[channels + c], SummedRows(op.rows, op.global, args.step),
                    op.epsilon);
    if (!op.backward) {
      for (int64_t i = c; i < count; i += channels) {
        args.out()[i] = (args.in(0)[i] - m.mean) * m.inverse * args.in(2)[c] + args.in(3)[c];
      }
      args.out(1)[c] = Blend(args.in(4)[c], m.mean, op.momentum);
      args.out(2)[c] = Blend(args.in(5)[c], m.Unbiased(), op.momentum);
      continue;
    }
    const double dbias = args.in<double>(3)[c];
    const double dscale = m.ScaleGradient(dbias, args.in<double>(3)[channels + c]);
    args.out(0)[c] = dscale * op.rows / m.count;
    args.out(1)[c] = dbias * op.rows / m.count;
    for (int64_t i = c; i < count; i += channels) {
      const double normalized = (args.in(1)[i] - m.mean) * m.inverse;
      args.out(2)[i] =
          args.in(4)[c] * m.inverse * (args.in(0)[i] - (dbias + normalized * dscale) / m.count);
    }
  }
}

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
