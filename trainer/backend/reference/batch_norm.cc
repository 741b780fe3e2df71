#include <algorithm>

#include "trainer/backend/reference/kernels.h"

namespace gradwire::reference {
namespace {

// Where an element of the images has its channel, its gate, and the first of its two sums.
struct Place {
  Place(const Images& images, int64_t index)
      : channel(index % images.channels),
        gate(index / images.channels / images.pixels * images.channels + channel),
        sum(2 * gate - channel) {}

  int64_t channel, gate, sum;
};

double Normalized(const float* lines, int64_t channels, int64_t c, double x) {
  return (x - lines[c]) * lines[channels + c] + lines[2 * channels + c];
}

// An element of an operand that may be absent.
double Or(const float* operand, int64_t index, double otherwise) {
  return operand == nullptr ? otherwise : operand[index];
}

}  // namespace

void Run(const ChannelSumsOp& op, const KernelArgs& args) {
  const auto [samples, pixels, channels] = op.images;
  double* sums = args.out<double>();
  std::fill_n(sums, samples * 2 * channels, 0.0);
  for (int64_t i = 0; i < op.images.count(); ++i) {
    const double x = args.in(0)[i];
    sums[Place(op.images, i).sum] += x;
    sums[Place(op.images, i).sum + channels] += x * x;
  }
}

void Run(const ChannelTotalsOp& op, const KernelArgs& args) {
  const auto [samples, pixels, channels] = op.images;
  const double *sums = args.in<double>(0), *x_sums = args.in<double>(3);
  double* totals = args.out<double>();
  std::fill_n(totals, 2 * channels, 0.0);
  for (int64_t i = 0; i < samples * channels; ++i) {
    const Place at({samples, 1, channels}, i);
    const double gate = Or(args.in(1), i, 1), dpooled = Or(args.in(2), i, 0);
    totals[at.channel] += gate * sums[at.sum] + dpooled;
    totals[channels + at.channel] += gate * sums[at.sum + channels];
    if (x_sums != nullptr) totals[channels + at.channel] += dpooled * x_sums[at.sum] / pixels;
  }
}

void Run(const BatchNormOp& op, const KernelArgs& args) {
  const int64_t channels = op.images.channels, rows = op.images.samples * op.images.pixels;
  const int64_t count = SummedRows(rows, op.global, args.step);
  std::vector<double> totals(2 * channels);
  for (int64_t i = 0; i < op.groups * 2 * channels; ++i)
    totals[i % (2 * channels)] += args.in<double>(0)[i];
  const double* of_x = op.backward ? args.in<double>(1) : totals.data();
  for (int64_t c = 0; c < channels; ++c) {
    const Moments m(of_x[c], of_x[channels + c], count, op.epsilon);
    const double factor = m.inverse * args.in(op.backward ? 2 : 1)[c];
    const float mean = m.mean;
    if (op.backward) {
      const double dbias = totals[c], dscale = m.ScaleGradient(dbias, totals[channels + c]);
      args.out(0)[c] = dscale * rows / count;
      args.out(1)[c] = dbias * rows / count;
      args.out(2)[c] = -factor * m.inverse * dscale / count;
      args.out(2)[channels + c] = -factor * (dbias + (mean - m.mean) * m.inverse * dscale) / count;
    } else {
      args.out(0)[c] = mean;
      args.out(0)[channels + c] = factor;
      args.out(0)[2 * channels + c] = args.in(2)[c] + (mean - m.mean) * factor;
      args.out(1)[c] = Blend(args.in(3)[c], m.mean, op.momentum);
      args.out(2)[c] = Blend(args.in(4)[c], m.Unbiased(), op.momentum);
    }
  }
  if (!op.backward) std::copy(totals.begin(), totals.end(), args.out<double>(3));
}

void Run(const NormalizedSumsOp& op, const KernelArgs& args) {
  const auto [samples, pixels, channels] = op.images;
  const float* lines = args.in(1);
  for (int64_t i = 0; i < samples * channels; ++i) {
    const Place at({samples, 1, channels}, i);
    const double plain = args.in<double>(0)[at.sum];
    const double weighted = args.in<double>(0)[at.sum + channels];
    args.out()[i] = op.of_gradient ? plain * Normalized(lines, channels, at.channel, 0) +
                                         weighted * lines[channels + at.channel]
                                   : Normalized(lines, channels, at.channel, plain / pixels);
  }
}

void Run(const AffineOp& op, const KernelArgs& args) {
  for (int64_t i = 0; i < op.images.count(); ++i) {
    const Place at(op.images, i);
    const double z = Normalized(args.in(1), op.images.channels, at.channel, args.in(0)[i]);
    const double y = z * Or(args.in(2), at.gate, 1) + Or(args.in(3), i, 0);
    args.out()[i] = op.relu && y <= 0 ? 0 : y;
  }
}

void Run(const AffineGradientOp& op, const KernelArgs& args) {
  const int64_t channels = op.images.channels;
  double* sums = args.out<double>();
  std::fill_n(sums, op.images.samples * 2 * channels, 0.0);
  for (int64_t i = 0; i < op.images.count(); ++i) {
    const Place at(op.images, i);
    const double x = args.in(2)[i];
    const double y = args.in(4) != nullptr ? Normalized(args.in(4), channels, at.channel, x)
                                           : Or(args.in(3), i, 1);
    const double g = y <= 0 ? 0 : args.in(0)[i] + Or(args.in(1), i, 0);
    sums[at.sum] += g;
    sums[at.sum + channels] += g * x;
    if (args.out(1) != nullptr) args.out(1)[i] = g;
  }
}

void Run(const NormGradientOp& op, const KernelArgs& args) {
  const int64_t channels = op.images.channels;
  const float *lines = args.in(2), *slopes = args.in(3);
  for (int64_t i = 0; i < op.images.count(); ++i) {
    const Place at(op.images, i);
    const int64_t c = at.channel;
    const double x = args.in(1)[i];
    const double g = op.relu && Normalized(lines, channels, c, x) <= 0 ? 0 : args.in(0)[i];
    const double dz =
        g * Or(args.in(4), at.gate, 1) + Or(args.in(5), at.gate, 0) / op.images.pixels;
    args.out()[i] = dz * lines[channels + c] + (x - lines[c]) * slopes[c] + slopes[channels + c];
  }
}

}  // namespace gradwire::reference
