// The operators of trainer/ops/batch_norm_ops.h. A lane's group is a sample, and its columns are
// channels, so a thread reads what it needs of each channel once.

#pragma once

#include "trainer/backend/cuda/bodies/grids.h"

namespace gradwire::cuda {

// The lines of a lane's channels.
template <int kWidth>
struct Lines {
  using Floats = Pack<float, kWidth>;

  GW_PORTABLE static Lines At(const float* lines, int64_t channels, int64_t first) {
    return {Floats::At(lines, first), Floats::At(lines, channels + first),
            Floats::At(lines, 2 * channels + first)};
  }
  GW_PORTABLE Line operator[](int i) const { return {mean[i], factor[i], shift[i]}; }

  Floats mean, factor, shift;
};

// A lane's part of a tensor [samples, channels], or `otherwise` if that is absent.
template <int kWidth>
GW_PORTABLE Pack<float, kWidth> OfSample(Input in, const Lane& lane, int64_t channels,
                                         float otherwise) {
  if (in) return Mixed<kWidth>::Load(in, lane.group * channels + lane.column);
  Pack<float, kWidth> same;
  GW_UNROLL
  for (int i = 0; i < kWidth; ++i) same.elements[i] = otherwise;
  return same;
}

// A source for a ChannelTotalsOp, whose rows are the samples.
struct SampleTerms {
  static constexpr int kWidth = 1;

  GW_PORTABLE void operator()(const Lane& lane, SumPair* pair) const {
    int64_t sample = lane.row;
    for (int64_t i = lane.first; i < lane.end; i += lane.step, sample += lane.row_step) {
      const SumPair term =
          GatedSums(sums.At(sample, lane.column), gate ? gate[i] : 1, dpooled ? dpooled[i] : 0,
                    dpooled ? x_sums.At(sample, lane.column).plain * per_pixel : 0);
      *pair = Merge(*pair, term, false);
    }
  }

  ChannelSums sums;
  Input gate, dpooled;
  ChannelSums x_sums;
  double per_pixel;
};

struct BatchNormSink {
  GW_PORTABLE void operator()(int64_t, int64_t c, SumPair total) const { channel.Finish(c, total); }

  BatchNormChannel channel;
};

// One call for each sample and channel.
struct NormalizedSums {
  GW_PORTABLE void operator()(int64_t i) const {
    const int64_t c = i % channels;
    out.Set(i, NormalizedSum(op, Line::Of(lines, sums.channels, c), sums.At(i / channels, c)));
  }

  NormalizedSumsOp op;
  Divisor channels;
  ChannelSums sums;
  const float* lines;
  Output out;
};

template <typename Access>
struct Affine {
  static constexpr int kWidth = Access::kWidth;
  using Loaded = typename Access::Loaded;

  struct Row {
    Loaded x, residual;
  };

  GW_PORTABLE void operator()(const Lane& lane) const {
    const auto own = Lines<kWidth>::At(lines, op.images.channels, lane.column);
    const auto gates = OfSample<kWidth>(gate, lane, op.images.channels, 1);
    const auto load = [&](int64_t i) {
      return Row{Access::Load(x, i), residual ? Access::Load(residual, i) : Loaded{}};
    };
    lane.ForEachRow<4>(load, [&](int64_t index, const Row& row) {
      typename Access::Floats result;
      GW_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const float value = own[i].At(row.x[i]) * gates[i] + row.residual[i];
        result.elements[i] = op.relu && value <= 0 ? 0 : value;
      }
      Access::Store(y, index, result);
    });
  }

  AffineOp op;
  Input x;
  const float* lines;
  Input gate, residual;
  Output y;
};

// A source for an AffineGradientOp with a plain ReLU, which the lines tell again.
template <typename Access>
struct MaskedGradient {
  static constexpr int kWidth = Access::kWidth;

  struct Row {
    typename Access::Loaded dy, x;
  };

  GW_PORTABLE void operator()(const Lane& lane, SumPair* pairs) const {
    const auto own = Lines<kWidth>::At(lines, channels, lane.column);
    const auto load = [&](int64_t i) { return Row{Access::Load(dy, i), Access::Load(x, i)}; };
    lane.ForEachRow<4>(load, [&](int64_t, const Row& row) {
      GW_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const double g = own[i].At(row.x[i]) <= 0 ? 0 : row.dy[i];
        pairs[i] = {pairs[i].plain + g, std::fma(g, double{row.x[i]}, pairs[i].weighted)};
      }
    });
  }

  int64_t channels;
  Input dy, x;
  const float* lines;
};

// A source for every other AffineGradientOp. It also stores g.
template <typename Access>
struct JoinedGradient {
  static constexpr int kWidth = Access::kWidth;
  using Loaded = typename Access::Loaded;

  struct Row {
    Loaded dy, more_dy, x, y;
  };

  GW_PORTABLE void operator()(const Lane& lane, SumPair* pairs) const {
    const auto load = [&](int64_t i) {
      return Row{Access::Load(dy, i), more_dy ? Access::Load(more_dy, i) : Loaded{},
                 Access::Load(x, i), y ? Access::Load(y, i) : Loaded{}};
    };
    lane.ForEachRow<2>(load, [&](int64_t index, const Row& row) {
      typename Access::Floats result;
      GW_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        result.elements[i] = y && row.y[i] <= 0 ? 0 : row.dy[i] + row.more_dy[i];
        const double value = result[i];
        pairs[i] = {pairs[i].plain + value, std::fma(value, double{row.x[i]}, pairs[i].weighted)};
      }
      if (g) Access::Store(g, index, result);
    });
  }

  Input dy, more_dy, x, y;
  Output g;
};

template <typename Access>
struct NormGradient {
  static constexpr int kWidth = Access::kWidth;
  using Floats = typename Access::Floats;

  struct Row {
    typename Access::Loaded g, x;
  };

  GW_PORTABLE void operator()(const Lane& lane) const {
    const int64_t channels = op.images.channels;
    const auto own = Lines<kWidth>::At(lines, channels, lane.column);
    // dx = g * g_factor + (x - mean) * x_factor + constant.
    const Floats x_factor = Floats::At(slopes, lane.column),
                 pooled = OfSample<kWidth>(dpooled, lane, channels, 0);
    Floats g_factor = OfSample<kWidth>(gate, lane, channels, 1);
    Floats constant = Floats::At(slopes, channels + lane.column);
    GW_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      g_factor.elements[i] *= own[i].factor;
      constant.elements[i] += pooled[i] * per_pixel * own[i].factor;
    }
    const auto load = [&](int64_t i) { return Row{Access::Load(g, i), Access::Load(x, i)}; };
    lane.ForEachRow<4>(load, [&](int64_t index, const Row& row) {
      Floats result;
      GW_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const float masked = op.relu && own[i].At(row.x[i]) <= 0 ? 0 : row.g[i];
        result.elements[i] =
            masked * g_factor[i] + ((row.x[i] - own[i].mean) * x_factor[i] + constant[i]);
      }
      Access::Store(dx, index, result);
    });
  }

  NormGradientOp op;
  float per_pixel;
  Input g, x;
  const float *lines, *slopes;
  Input gate, dpooled;
  Output dx;
};

}  // namespace gradwire::cuda
