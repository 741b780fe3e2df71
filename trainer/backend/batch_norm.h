// A BatchNormOp as the fast back ends run it: first each channel, then each element.

#pragma once

#include "trainer/ops/ops.h"

namespace gradwire {

// For each channel: out = (x - mean) * x_factor + shift, and backward + dy * dy_factor.
struct ChannelLines {
  static constexpr size_t kFloatsPerChannel = 4;

  ChannelLines(float* memory, int64_t channels)
      : mean(memory),
        x_factor(mean + channels),
        shift(x_factor + channels),
        dy_factor(shift + channels) {}

  GW_PORTABLE float At(int64_t c, float x) const { return (x - mean[c]) * x_factor[c] + shift[c]; }

  float *mean, *x_factor, *shift, *dy_factor;
};

// Sets a channel's line, and its new statistics or its parameters' gradients.
struct BatchNormChannel {
  template <typename Args>
  BatchNormChannel(const BatchNormOp& op, const Args& args)
      : op(op),
        count(SummedRows(op.rows, op.global, args.step)),
        lines(args.scratch, op.channels),
        sums(args.template in<double>(op.backward ? 2 : 1)),
        scale(args.in(op.backward ? 4 : 2)),
        first(args.out(op.backward ? 0 : 1)),
        second(args.out(op.backward ? 1 : 2)) {
    if (op.backward) {
      dy_sums = args.template in<double>(3);
    } else {
      bias = args.in(3);
      running_mean = args.in(4);
      running_variance = args.in(5);
    }
  }

  GW_PORTABLE void operator()(int64_t c) const {
    const Moments m(sums[c], sums[op.channels + c], count, op.epsilon);
    double x_factor = m.inverse * scale[c], shift = 0;
    if (op.backward) {
      const double dbias = dy_sums[c], dscale = m.ScaleGradient(dbias, dy_sums[op.channels + c]);
      first[c] = dscale * op.rows / count;
      second[c] = dbias * op.rows / count;
      lines.dy_factor[c] = x_factor;
      shift = -x_factor * dbias / count;
      x_factor *= -m.inverse * dscale / count;
    } else {
      shift = bias[c];
      first[c] = Blend(running_mean[c], m.mean, op.momentum);
      second[c] = Blend(running_variance[c], m.Unbiased(), op.momentum);
    }
    lines.mean[c] = m.mean;
    lines.x_factor[c] = x_factor;
    // With what the mean loses as a float.
    lines.shift[c] = shift + (lines.mean[c] - m.mean) * x_factor;
  }

  BatchNormOp op;
  int64_t count;
  ChannelLines lines;
  const double *sums, *dy_sums = nullptr;
  const float *scale, *bias = nullptr, *running_mean = nullptr, *running_variance = nullptr;
  // The two outputs that have one value for each channel.
  float *first, *second;
};

}  // namespace gradwire
