// One call for each lane of a line whose sums are known. `dy` is absent going forward.

#pragma once

#include "trainer/backend/cuda/bodies/grids.h"

namespace gradwire::cuda {

// Calls `result(first[i], second[i])` for a lane's elements, and stores it. `second` may be absent.
template <typename Result>
GW_PORTABLE void MapLane(const Lane& lane, Input first, Input second, Output out,
                         const Result& result) {
  lane.ForEachRow<4>(
      [&](int64_t i) {
        return Pack<float, 2>{{first[i], second ? second[i] : 0}};
      },
      [&](int64_t i, Pack<float, 2> both) { out.Set(i, result(both[0], both[1])); });
}

struct Normalize {
  GW_PORTABLE void operator()(const Lane& lane) const {
    const SumPair of_x = sums.At(lane.group, 0), of_dy = dy ? dy_sums.At(lane.group, 0) : SumPair{};
    const Moments m(of_x.plain, of_x.weighted, op.width, op.epsilon);
    const double dy_mean = of_dy.plain / m.count;
    const double along = m.ScaleGradient(of_dy.plain, of_dy.weighted) / m.count;
    MapLane(lane, x, dy, out, [&](float value, float gradient) {
      const double y = (value - m.mean) * m.inverse;
      return dy ? m.inverse * (gradient - (dy_mean + y * along)) : y;
    });
  }

  NormalizeOp op;
  Input x, dy;
  ChannelSums sums, dy_sums;
  Output out;
};

struct Softmax {
  GW_PORTABLE void operator()(const Lane& lane) const {
    const SumPair s = sums.At(lane.group, lane.column);
    if (dy) {
      return MapLane(lane, v, dy, out, [&](float y, float gradient) {
        return op.log ? gradient - std::exp(y) * s.plain : y * (gradient - s.weighted);
      });
    }
    const float top = largest.At(lane.group, lane.column).plain, sum = s.plain,
                log_sum = std::log(sum);
    MapLane(lane, v, dy, out,
            [&](float x, float) { return op.log ? x - top - log_sum : std::exp(x - top) / sum; });
  }

  SoftmaxOp op;
  // x going forward, and y going back.
  Input v, dy;
  // Of the exponentials going forward, and of dy and dy * y going back.
  ChannelSums sums, largest;
  Output out;
};

}  // namespace gradwire::cuda
