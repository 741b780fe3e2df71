// One call for each element. `dy` is null going forward.

#pragma once

#include "trainer/backend/batch_norm.h"
#include "trainer/backend/cuda/bodies/reduce.h"

namespace gradwire::cuda {

struct BatchNormElement {
  GW_PORTABLE void operator()(int64_t i) const {
    const int64_t c = i % channels;
    out[i] = dy == nullptr ? lines.At(c, x[i]) : lines.At(c, x[i]) + dy[i] * lines.dy_factor[c];
  }

  int64_t channels;
  ChannelLines lines;
  const float *x, *dy;
  float* out;
};

struct Normalize {
  GW_PORTABLE void operator()(int64_t i) const {
    const int64_t row = i / op.width;
    const Moments m(sums[row].a, sums[row].b, op.width, op.epsilon);
    const double y = (x[i] - m.mean) * m.inverse;
    if (dy == nullptr) {
      out[i] = y;
    } else {
      const Pair s = dy_sums[row];
      out[i] = m.inverse * (dy[i] - (s.a + y * m.ScaleGradient(s.a, s.b)) / m.count);
    }
  }

  NormalizeOp op;
  const float *x, *dy;
  const Pair *sums, *dy_sums;
  float* out;
};

struct Softmax {
  GW_PORTABLE void operator()(int64_t i) const {
    const int64_t line = LineOf(op.axis, i);
    const Pair s = sums[line];
    if (dy != nullptr) {
      out[i] = op.log ? dy[i] - std::exp(v[i]) * s.a : v[i] * (dy[i] - s.b);
    } else {
      const float shifted = v[i] - largest[line].a, sum = s.a;
      out[i] = op.log ? shifted - std::log(sum) : std::exp(shifted) / sum;
    }
  }

  SoftmaxOp op;
  // x going forward, and y going back.
  const float *v, *dy;
  // Of the exponentials going forward, and of dy and dy * y going back.
  const Pair *sums, *largest;
  float* out;
};

}  // namespace gradwire::cuda
