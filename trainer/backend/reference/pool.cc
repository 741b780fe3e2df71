#include <algorithm>

#include "trainer/backend/reference/kernels.h"

namespace gradwire::reference {
namespace {

int64_t OutputPixels(const Pooling& p) { return p.batch * p.height.out * p.width.out; }

void ZeroInput(const Pooling& p, float* dx) {
  std::fill_n(dx, p.batch * p.height.in * p.width.in * p.channels, 0.0f);
}

}  // namespace

void Run(const MaxPoolOp& op, const KernelArgs& args) {
  const Pooling& p = op.pooling;
  const float* x = args.in(op.backward ? 1 : 0);
  if (op.backward) ZeroInput(p, args.out());
  for (int64_t y = 0; y < OutputPixels(p) * p.channels; ++y) {
    int64_t winner = -1;
    ForEachTap(p.height, p.width, y / p.channels, [&](int64_t source, int64_t) {
      const int64_t i = source * p.channels + y % p.channels;
      if (winner < 0 || x[i] > x[winner] || std::isnan(x[i])) winner = i;
    });
    if (op.backward) {
      args.out()[winner] += args.in(0)[y];
    } else {
      args.out()[y] = x[winner];
    }
  }
}

void Run(const AveragePoolOp& op, const KernelArgs& args) {
  const Pooling& p = op.pooling;
  const float* in = args.in(0);
  float* out = args.out();
  if (op.backward) ZeroInput(p, out);
  for (int64_t pixel = 0; pixel < OutputPixels(p); ++pixel) {
    const float share = 1.0 / (p.height.Taps(pixel / p.width.out % p.height.out, op.count_padding) *
                               p.width.Taps(pixel % p.width.out, op.count_padding));
    const int64_t y = pixel * p.channels;
    if (!op.backward) std::fill_n(out + y, p.channels, 0.0f);
    ForEachTap(p.height, p.width, pixel, [&](int64_t source, int64_t) {
      const int64_t x = source * p.channels, from = op.backward ? y : x, to = op.backward ? x : y;
      for (int64_t c = 0; c < p.channels; ++c) out[to + c] += share * in[from + c];
    });
  }
}

}  // namespace gradwire::reference
