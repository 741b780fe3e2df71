// Sources and sinks for Reduced.

#pragma once

#include "trainer/backend/cuda/bodies/grids.h"

namespace gradwire::cuda {

// The sums of x and of x * x.
template <typename Access>
struct Powers {
  static constexpr int kWidth = Access::kWidth;

  GW_PORTABLE void operator()(const Lane& lane, SumPair* pairs) const {
    lane.ForEachRow<4>(
        [&](int64_t i) { return Access::Load(x, i); },
        [&](int64_t, const typename Access::Loaded& values) {
          GW_UNROLL
          for (int i = 0; i < kWidth; ++i) {
            const double value = values[i];
            pairs[i] = {pairs[i].plain + value, std::fma(value, value, pairs[i].weighted)};
          }
        });
  }

  Input x;
};

// A function of two tensors, for softmax, layer normalization and the losses.
struct Terms {
  static constexpr int kWidth = 1;

  enum Kind {
    // The sums of a and of a * b.
    kSums,
    // The largest a and the largest b.
    kLargest,
    // The sum of exp(a - the line's `largest`).
    kExponentials,
    // The sum of the losses of a against the labels b.
    kLosses,
  };

  GW_PORTABLE void operator()(const Lane& lane, SumPair* pair) const {
    const float top = kind == kExponentials ? largest.At(lane.group, lane.column).plain : 0;
    lane.ForEachRow<4>(
        [&](int64_t i) {
          return Pack<float, 2>{{a[i], b[i]}};
        },
        [&](int64_t, Pack<float, 2> both) {
          *pair = Merge(*pair, Of(both[0] - top, both[1]), kind == kLargest);
        });
  }

  GW_PORTABLE SumPair Of(float first, float second) const {
    if (kind == kExponentials) return {std::exp(first), 0};
    if (kind == kLosses) return {ElementLoss(loss, first, second), 0};
    return {first, kind == kSums ? double{first} * second : second};
  }

  Kind kind = kSums;
  Input a, b;
  ChannelSums largest = {};
  Loss loss = Loss::kMse;
};

// Pairs that a PairSink has stored, `rows` of them for each group.
struct StoredPairs {
  static constexpr int kWidth = 1;

  GW_PORTABLE void operator()(const Lane& lane, SumPair* pair) const {
    int64_t row = lane.group * rows + lane.row - lane.row_step;
    lane.ForEachRow<4>([&](int64_t) { return stored.At(row += lane.row_step, lane.column); },
                       [&](int64_t, SumPair next) { *pair = Merge(*pair, next, largest); });
  }

  ChannelSums stored;
  int64_t rows;
  bool largest = false;
};

// Writes doubles [groups, 2, columns]; or if `scaled` is set, [groups, columns] with each pair's
// first sum times `scale`.
struct PairSink {
  GW_PORTABLE void operator()(int64_t group, int64_t column, SumPair pair) const {
    if (scaled) return scaled.Set(group * columns + column, pair.plain * scale);
    pairs[2 * group * columns + column] = pair.plain;
    pairs[(2 * group + 1) * columns + column] = pair.weighted;
  }

  int64_t columns;
  double* pairs;
  Output scaled = {};
  float scale = 1;
};

}  // namespace gradwire::cuda
