// One call for each element of y, or going back of dx, which collects from the windows that hold
// it.

#pragma once

#include "trainer/ops/ops.h"

namespace gradwire::cuda {

// Calls `visit(other, tap, y, x)` for each pair of an input and an output element of which element
// `i` is one: an output, or if `backward` an input. (y, x) is the output's place.
template <typename Visit>
GW_PORTABLE void ForEachLink(const Pooling& p, bool backward, int64_t i, Visit visit) {
  const Sweep &h = p.height, &w = p.width;
  const int64_t rows = backward ? h.in : h.out, columns = backward ? w.in : w.out;
  const int64_t pixel = i / p.channels, image = pixel / columns / rows;
  const int64_t y = pixel / columns % rows, x = pixel % columns;
  const int64_t other_rows = backward ? h.out : h.in, other_columns = backward ? w.out : w.in;
  for (int64_t ky = 0; ky < h.kernel; ++ky) {
    const int64_t oy = backward ? h.Reader(y, ky) : h.Source(y, ky);
    for (int64_t kx = 0; kx < w.kernel && oy >= 0 && oy < other_rows; ++kx) {
      const int64_t ox = backward ? w.Reader(x, kx) : w.Source(x, kx);
      if (ox < 0 || ox >= other_columns) continue;
      visit(((image * other_rows + oy) * other_columns + ox) * p.channels + i % p.channels,
            ky * w.kernel + kx, backward ? oy : y, backward ? ox : x);
    }
  }
}

struct MaxPool {
  GW_PORTABLE void operator()(int64_t i) const {
    float result = 0;
    int32_t winner = -1;
    ForEachLink(op.pooling, op.backward, i, [&](int64_t other, int64_t tap, int64_t, int64_t) {
      if (op.backward) {
        if (winners[other] == tap) result += in[other];
      } else if (winner < 0 || in[other] > result || std::isnan(in[other])) {
        result = in[other];
        winner = tap;
      }
    });
    out[i] = result;
    if (!op.backward) winners[i] = winner;
  }

  MaxPoolOp op;
  const float* in;
  float* out;
  // Each window's tap; written going forward.
  int32_t* winners;
};

struct AveragePool {
  GW_PORTABLE void operator()(int64_t i) const {
    const Pooling& p = op.pooling;
    float sum = 0, share = 0;
    ForEachLink(p, op.backward, i, [&](int64_t other, int64_t, int64_t y, int64_t x) {
      if (op.backward || share == 0) {
        share = 1.0f / (p.height.Taps(y, op.count_padding) * p.width.Taps(x, op.count_padding));
      }
      sum += share * in[other];
    });
    out[i] = sum;
  }

  AveragePoolOp op;
  const float* in;
  float* out;
};

}  // namespace gradwire::cuda
