#pragma once

#include "trainer/backend/cuda/bodies/grids.h"

namespace gradwire::cuda {

// One call for each lane of a row of x. That with the row's first element also gives its loss.
struct RowLoss {
  GW_PORTABLE void operator()(const Lane& lane) const {
    const int64_t row = lane.group;
    const bool entropy = op.loss == Loss::kCrossEntropy;
    const int64_t label = entropy ? row * op.width + classes[row] : 0;
    if (lane.row == 0) {
      const SumPair s = rows.At(row, 0);
      // By way of the likeliest class, whose probability cannot underflow.
      losses[row] = entropy ? s.plain - x[label] - std::log(s.weighted) : s.plain / op.width;
    }
    for (int64_t i = lane.first; dx && i < lane.end; i += lane.step) {
      dx.Set(i, entropy ? scale * (double{other[i]} - (i == label))
                        : scale * ElementLossSlope(op.loss, x[i], other[i]) / op.width);
    }
  }

  LossOp op;
  double scale;
  // `other` is the probabilities for cross entropy, and otherwise the labels.
  Input x, other;
  const int64_t* classes;
  // The largest x and probability for cross entropy, and otherwise the sum of the losses.
  ChannelSums rows;
  double* losses;
  Output dx;
};

}  // namespace gradwire::cuda
