#pragma once

#include "trainer/backend/cuda/bodies/reduce.h"

namespace gradwire::cuda {

// One call for each element of x. That for a row's first also gives the row's loss.
struct LossElement {
  GW_PORTABLE void operator()(int64_t i) const {
    const int64_t row = i / op.width, column = i % op.width;
    if (op.loss == Loss::kCrossEntropy) {
      // By way of the likeliest class, whose probability cannot underflow.
      if (column == 0) losses[row] = rows[row].a - x[i + classes[row]] - std::log(rows[row].b);
      if (dx != nullptr) dx[i] = scale * (double{other[i]} - (column == classes[row]));
    } else {
      if (column == 0) losses[row] = rows[row].a / op.width;
      if (dx != nullptr) dx[i] = scale * ElementLossSlope(op.loss, x[i], other[i]) / op.width;
    }
  }

  LossOp op;
  double scale;
  // The probabilities for cross entropy, and otherwise the labels.
  const float *x, *other;
  const int64_t* classes;
  // The largest x and probability for cross entropy, and otherwise the sum of the losses.
  const Pair* rows;
  double* losses;
  float* dx;
};

}  // namespace gradwire::cuda
