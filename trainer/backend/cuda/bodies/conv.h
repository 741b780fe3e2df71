#pragma once

#include "trainer/backend/cuda/bodies/pool.h"

namespace gradwire::cuda {

// A convolution for the shapes that cuDNN refuses. One call for each element of the
// output.
struct DirectConv {
  GW_PORTABLE void operator()(int64_t i) const {
    const Sweep &h = op.height, &w = op.width;
    const int64_t ins = op.in_channels / op.groups, outs = op.out_channels / op.groups;
    const int64_t taps = h.kernel * w.kernel;
    double sum = bias == nullptr ? 0 : bias[i % op.out_channels];
    if (op.pass == ConvOp::kWeights) {
      const int64_t k = i / taps / ins, c = k / outs * ins + i / taps % ins;
      for (int64_t pixel = 0; pixel < op.batch * h.out * w.out; ++pixel) {
        const int64_t y = h.Source(pixel / w.out % h.out, i % taps / w.kernel);
        const int64_t x = w.Source(pixel % w.out, i % w.kernel);
        if (!h.Inside(y) || !w.Inside(x)) continue;
        const int64_t source = (pixel / w.out / h.out * h.in + y) * w.in + x;
        sum += double{a[pixel * op.out_channels + k]} * b[source * op.in_channels + c];
      }
    } else {
      const bool back = op.pass == ConvOp::kData;
      const int64_t channels = back ? op.in_channels : op.out_channels, own = i % channels;
      const int64_t others = back ? outs : ins, first = own / (back ? ins : outs) * others;
      pixels.ForEach(i / channels, [&](int64_t pixel, int64_t tap, int64_t, int64_t) {
        for (int64_t other = first; other < first + others; ++other) {
          const int64_t weight = back ? other * ins + own % ins : own * ins + other % ins;
          sum += double{a[pixel * others * op.groups + other]} * b[weight * taps + tap];
        }
      });
    }
    out.Set(i, sum);
  }

  ConvOp op;
  // Between the pixels of x and y, as if they had one channel.
  Links pixels;
  Input a, b;
  const float* bias;
  Output out;
};

}  // namespace gradwire::cuda
