// One call for each Access::kWidth channels of a pixel of y; or going back of dx, which collects
// from the windows that hold it.

#pragma once

#include "trainer/backend/cuda/bodies/access.h"
#include "trainer/backend/cuda/bodies/divisor.h"
#include "trainer/ops/ops.h"

namespace gradwire::cuda {

// Which elements of a window's input and output belong together.
class Links {
 public:
  // Starts from the output, or if `backward` from the input.
  Links(const Pooling& p, bool backward)
      : height_(p.height, backward), width_(p.width, backward), channels_(p.channels) {}

  // Calls `visit(other, tap, y, x)` for each element `other` that element `i` is linked to. (y, x)
  // is the place of whichever is the output.
  template <typename Visit>
  GW_PORTABLE void ForEach(int64_t i, const Visit& visit) const {
    const int64_t pixel = i / channels_, row = pixel / width_.own, image = row / height_.own;
    const int64_t channel = i % channels_, y = row % height_.own, x = pixel % width_.own;
    for (int64_t ky = 0; ky < height_.sweep.kernel; ++ky) {
      const int64_t oy = height_.Other(y, ky);
      for (int64_t kx = 0; kx < width_.sweep.kernel && oy >= 0; ++kx) {
        const int64_t ox = width_.Other(x, kx);
        if (ox < 0) continue;
        visit(((image * height_.others + oy) * width_.others + ox) * channels_ + channel,
              ky * width_.sweep.kernel + kx, height_.backward ? oy : y, width_.backward ? ox : x);
      }
    }
  }

 private:
  struct Axis {
    Axis(const Sweep& s, bool backward)
        : sweep(s),
          own(backward ? s.in : s.out),
          stride(s.stride),
          others(backward ? s.out : s.in),
          backward(backward) {}

    // The place that tap `k` links `place` to, or a negative number.
    GW_PORTABLE int64_t Other(int64_t place, int64_t k) const {
      const int64_t start = place + sweep.padding - k * sweep.dilation;
      if (backward && (start < 0 || start % stride != 0)) return -1;
      const int64_t other = backward ? start / stride : sweep.Source(place, k);
      return other < others ? other : -1;
    }

    Sweep sweep;
    Divisor own, stride;
    int64_t others;
    bool backward;
  };

  Axis height_, width_;
  Divisor channels_;
};

template <typename Access>
struct MaxPool {
  static constexpr int kWidth = Access::kWidth;
  using Taps = Pack<int32_t, kWidth>;

  GW_PORTABLE void operator()(int64_t index) const {
    index *= kWidth;
    typename Access::Floats result = {};
    Taps best = {};
    bool first = true;
    links.ForEach(index, [&](int64_t other, int64_t tap, int64_t, int64_t) {
      const auto values = Access::Load(in, other);
      if (backward) best = Taps::At(winners, other);
      GW_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        if (backward) {
          if (best.elements[i] == tap) result.elements[i] += values[i];
        } else if (first || values[i] > result[i] || std::isnan(values[i])) {
          result.elements[i] = values[i];
          best.elements[i] = tap;
        }
      }
      first = false;
    });
    Access::Store(out, index, result);
    if (!backward) best.WriteTo(winners, index);
  }

  Links links;
  bool backward;
  Input in;
  Output out;
  // Each window's tap; written going forward.
  int32_t* winners;
};

template <typename Access>
struct AveragePool {
  GW_PORTABLE void operator()(int64_t index) const {
    index *= Access::kWidth;
    const Pooling& p = op.pooling;
    typename Access::Floats sums = {};
    float share = 0;
    links.ForEach(index, [&](int64_t other, int64_t, int64_t y, int64_t x) {
      const auto values = Access::Load(in, other);
      if (op.backward || share == 0) {
        share = 1.0f / (p.height.Taps(y, op.count_padding) * p.width.Taps(x, op.count_padding));
      }
      GW_UNROLL
      for (int i = 0; i < Access::kWidth; ++i) sums.elements[i] += share * values[i];
    });
    Access::Store(out, index, sums);
  }

  AveragePoolOp op;
  Links links;
  Input in;
  Output out;
};

}  // namespace gradwire::cuda
