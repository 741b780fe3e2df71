// Convolutions in float32 whose groups have few channels, in multiples of four. A thread keeps a
// square of four by four sums in its registers.

#pragma once

#include <cmath>

#include "trainer/backend/cuda/bodies/pool.h"

namespace gradwire::cuda {

using Four = Pack<float, 4>;

GW_PORTABLE void AddMultiple(Four& sum, float factor, const Four& values) {
  GW_UNROLL
  for (int i = 0; i < 4; ++i) sum.elements[i] = std::fma(factor, values[i], sum[i]);
}

// The forward pass, or the input gradient. One call for each four channels of four neighbouring
// pixels of the output.
struct GroupedConv {
  GW_PORTABLE void operator()(int64_t index) const {
    const int64_t channel = index % quads * 4, channels = quads.value() * 4;
    const int64_t row = index / quads / tiles, first_x = index / quads % tiles * 4;
    const int64_t image = row / height.own, y = row % height.own;
    const int64_t first_in = channel / group_outs * group_ins;
    Four sums[4] = {};
    for (int64_t kx = 0; kx < width.sweep.kernel; ++kx) {
      int64_t xs[4];
      GW_UNROLL
      for (int p = 0; p < 4; ++p) xs[p] = width.Other(first_x + p, kx);
      for (int64_t ky = 0; ky < height.sweep.kernel; ++ky) {
        const int64_t other_y = height.Other(y, ky);
        if (other_y < 0) continue;
        const float* line = in + (image * height.others + other_y) * width.others * ins + first_in;
        const float* tap =
            weights + (ky * width.sweep.kernel + kx) * group_ins * channels + channel;
        GW_NO_UNROLL
        for (int64_t j = 0; j < group_ins; j += 4) {
          Four values[4], factors[4];
          GW_UNROLL
          for (int i = 0; i < 4; ++i) {
            values[i] = xs[i] < 0 ? Four{} : Four::At(line, xs[i] * ins + j);
            factors[i] = Four::At(tap, (j + i) * channels);
          }
          GW_UNROLL
          for (int i = 0; i < 16; ++i)
            AddMultiple(sums[i % 4], values[i % 4][i / 4], factors[i / 4]);
        }
      }
    }
    GW_UNROLL
    for (int p = 0; p < 4; ++p) {
      if (first_x + p < width.own.value())
        sums[p].WriteTo(out, (row * width.own + first_x + p) * channels + channel);
    }
  }

  // From the pixels of `out` to those of `in`.
  Links::Axis height, width;
  // The output's channels and its width, each in fours.
  Divisor quads, tiles;
  // The channels of `in`, and those of one group in `in` and in `out`.
  int64_t ins, group_ins;
  Divisor group_outs;
  const float* in;
  // [taps, group_ins, the output's channels]
  const float* weights;
  float* out;
};

// The weight gradient of each part of dy's rows. One call for each part, tap, four channels of a
// group of x, and four channels of dy.
struct GroupedConvWeights {
  GW_PORTABLE void operator()(int64_t index) const {
    const Sweep &h = op.height, &w = op.width;
    const int64_t channel = index % quads * 4, j = index / quads % group_quads * 4;
    const int64_t tap = index / quads / group_quads % taps,
                  part = index / quads / group_quads / taps;
    const int64_t ky = tap / kernel_width, kx = tap % kernel_width;
    const int64_t group_ins = group_quads.value() * 4,
                  first_in = channel / group_outs * group_ins + j;
    const int64_t end = (part + 1) * part_rows, rows = op.batch * h.out;
    Four sums[4] = {};
    GW_NO_UNROLL
    for (int64_t row = part * part_rows; row < end && row < rows; ++row) {
      const int64_t y = h.Source(row % height, ky);
      if (!h.Inside(y)) continue;
      const float* dy_line = dy + row * w.out * op.out_channels + channel;
      const float* x_line = x + (row / height * h.in + y) * w.in * op.in_channels + first_in;
      GW_NO_UNROLL
      for (int64_t first = 0; first < w.out; first += 4) {
        Four factors[4], values[4];
        GW_UNROLL
        for (int p = 0; p < 4; ++p) {
          const int64_t source = w.Source(first + p, kx);
          const bool inside = first + p < w.out && w.Inside(source);
          factors[p] = inside ? Four::At(dy_line, (first + p) * op.out_channels) : Four{};
          values[p] = inside ? Four::At(x_line, source * op.in_channels) : Four{};
        }
        GW_UNROLL
        for (int i = 0; i < 16; ++i) AddMultiple(sums[i % 4], values[i / 4][i % 4], factors[i / 4]);
      }
    }
    GW_UNROLL
    for (int i = 0; i < 4; ++i)
      sums[i].WriteTo(partials,
                      ((part * taps + tap) * group_ins + j + i) * op.out_channels + channel);
  }

  ConvOp op;
  // The channels of dy and those of a group of x, each in fours.
  Divisor quads, group_quads;
  Divisor group_outs, taps, kernel_width;
  // Of dy.
  Divisor height;
  int64_t part_rows;
  const float *dy, *x;
  // [parts, taps, the channels of a group of x, those of dy]
  float* partials;
};

}  // namespace gradwire::cuda
