// The arithmetic of trainer/ops/batch_norm_ops.h for one channel, which the fast back ends share.
// Each class is made from an operator and its KernelArgs.

#pragma once

#include "trainer/ops/ops.h"

namespace gradwire {

// One channel's sum of some v, and of v * x.
struct SumPair {
  double plain = 0;
  double weighted = 0;
};

// Doubles [groups, 2, channels].
struct ChannelSums {
  GW_PORTABLE SumPair At(int64_t group, int64_t c) const {
    return {data[2 * group * channels + c], data[(2 * group + 1) * channels + c]};
  }

  const double* data;
  int64_t channels;
};

// What normalizes one channel. Both passes evaluate it alike, so they agree on the sign of z.
struct Line {
  GW_PORTABLE static Line Of(const float* lines, int64_t channels, int64_t c) {
    return {lines[c], lines[channels + c], lines[2 * channels + c]};
  }

  GW_PORTABLE float At(float x) const { return (x - mean) * factor + shift; }
  // The sum of v * z.
  GW_PORTABLE double WeightedSum(SumPair v) const {
    return (v.weighted - mean * v.plain) * factor + shift * v.plain;
  }

  float mean, factor, shift;
};

// What a NormalizedSumsOp gives for one sample and channel.
GW_PORTABLE float NormalizedSum(const NormalizedSumsOp& op, Line line, SumPair sums) {
  if (op.of_gradient) return line.WeightedSum(sums);
  const double pixels = op.images.pixels;
  return line.WeightedSum({pixels, sums.plain}) / pixels;
}

// One sample's term in a ChannelTotalsOp. `x_mean` is over its pixels.
GW_PORTABLE SumPair GatedSums(SumPair sums, float gate, float dpooled, double x_mean) {
  return {sums.plain * gate + dpooled, sums.weighted * gate + dpooled * x_mean};
}

// A BatchNormOp, for a channel whose groups have been added up.
struct BatchNormChannel {
  template <typename Args>
  BatchNormChannel(const BatchNormOp& op, const Args& args)
      : op(op),
        rows(op.images.samples * op.images.pixels),
        count(SummedRows(rows, op.global, args.step)),
        sums{args.template in<double>(0), op.images.channels},
        scale(args.in(op.backward ? 2 : 1)),
        totals(op.backward ? const_cast<double*>(args.template in<double>(1))
                           : args.template out<double>(3)),
        lines(args.out(op.backward ? 2 : 0)),
        first(args.out(op.backward ? 0 : 1)),
        second(args.out(op.backward ? 1 : 2)) {
    if (op.backward) return;
    bias = args.in(2);
    running_mean = args.in(3);
    running_variance = args.in(4);
  }

  GW_PORTABLE void Finish(int64_t c, SumPair total) const {
    const int64_t channels = op.images.channels;
    if (!op.backward) {
      totals[c] = total.plain;
      totals[channels + c] = total.weighted;
    }
    const Moments m(totals[c], totals[channels + c], count, op.epsilon);
    const double factor = m.inverse * scale[c];
    // Each shift makes up for what the mean loses as a float.
    const double lost = static_cast<float>(m.mean) - m.mean;
    if (op.backward) {
      const double dscale = m.ScaleGradient(total.plain, total.weighted);
      const double slope = -factor * m.inverse * dscale / count;
      first[c] = dscale * rows / count;
      second[c] = total.plain * rows / count;
      lines[c] = slope;
      lines[channels + c] = -factor * total.plain / count + lost * slope;
    } else {
      first[c] = Blend(running_mean[c], m.mean, op.momentum);
      second[c] = Blend(running_variance[c], m.Unbiased(), op.momentum);
      lines[c] = m.mean;
      lines[channels + c] = factor;
      lines[2 * channels + c] = bias[c] + lost * factor;
    }
  }

  BatchNormOp op;
  // How many values of a channel this trainer has, and how many the sums are over.
  int64_t rows, count;
  ChannelSums sums;
  const float *scale, *bias = nullptr, *running_mean = nullptr, *running_variance = nullptr;
  // Of x. They are written going forward, and read going back.
  double* totals;
  // The slopes, going back.
  float* lines;
  // The new running mean and variance, or dscale and dbias.
  float *first, *second;
};

}  // namespace gradwire
