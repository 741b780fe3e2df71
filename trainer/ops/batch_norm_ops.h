// The operators that make up a batch normalization, with the gate, the residual and the ReLU that
// may follow it:
//
//   z = (x - mean) * factor + shift        y = relu(z * gate + residual)
//
// z is never stored. Each pass reads the images twice: once for sums over each sample's pixels, and
// once to write its result. All else works on those sums. The notation is that of ops.h.
// What has one number for each channel is float32.

#pragma once

#include <cstdint>

#include "common/base/portable.h"

namespace gradwire {

// The shape of x, y, the residual and their gradients. A gate is [samples, channels].
struct Images {
  int64_t samples = 1;
  int64_t pixels = 1;
  int64_t channels = 1;

  GW_PORTABLE int64_t count() const { return samples * pixels * channels; }
};

// x -> doubles [samples, 2, channels]: each sample's sums of x, and of x * x.
struct ChannelSumsOp {
  Images images;
};

// sums [samples, 2, channels], gate?, dpooled?, x_sums? -> doubles [2, channels]: the sums over all
// samples. With the others, `sums` are an AffineGradientOp's, and the totals are those of dz and of
// dz * x. dpooled is the gradient of z's mean over the pixels, and x_sums are x's ChannelSums.
struct ChannelTotalsOp {
  Images images;
};

// sums [groups, 2, channels] of x and x * x, scale, bias, running mean, running variance
//   -> lines [3, channels] of mean, factor and shift; the new running mean and variance; and
//      doubles [2, channels] with the totals of the sums.
// Backward: such sums of dz and dz * x, those totals, scale
//   -> dscale, dbias, and the slopes [2, channels] that NormGradientOp takes.
struct BatchNormOp {
  Images images;
  // One for each sample, or 1 after a ChannelTotalsOp.
  int64_t groups = 1;
  float epsilon = 0;
  float momentum = 0;
  // The sums are over the global batch. dscale and dbias are then this trainer's share of theirs.
  bool global = false;
  bool backward = false;
};

// sums [samples, 2, channels], lines -> [samples, channels]. From x's ChannelSums it gives z's mean
// over the pixels, and with `of_gradient`, from an AffineGradientOp's sums, the gate's gradient.
struct NormalizedSumsOp {
  Images images;
  bool of_gradient = false;
};

// x, lines, gate?, residual? -> y.
struct AffineOp {
  Images images;
  bool relu = false;
};

// dy, more_dy?, x, y?, lines? -> doubles [samples, 2, channels] with the sums of g and g * x; g?.
// g is dy + more_dy, but 0 where the ReLU gave 0. That is told by y or by z, if either y or the
// lines are given. g is stored if and only if more_dy or y is given, and the lines never come with
// those.
struct AffineGradientOp {
  Images images;
};

// g, x, lines, slopes, gate?, dpooled? -> dx, which is
//   (g * gate + dpooled / pixels) * factor + (x - mean) * slopes[0] + slopes[1].
// With `relu`, g counts as 0 where z is not positive, and there is no gate.
struct NormGradientOp {
  Images images;
  bool relu = false;
};

}  // namespace gradwire
