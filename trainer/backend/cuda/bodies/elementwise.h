// One call for each element of the output.

#pragma once

#include "trainer/backend/cuda/bodies/view.h"

namespace gradwire::cuda {

struct Unary {
  GW_PORTABLE void operator()(int64_t i) const {
    out[i] = v == nullptr ? function.Of(in[i]) : function.Back(in[i], v[i]);
  }

  Function function;
  // `v` is null going forward.
  const float *in, *v;
  float* out;
};

struct Binary {
  GW_PORTABLE void operator()(int64_t i) const {
    out[i] = Combine(arithmetic, a[a_view[i]], b[b_view[i]]);
  }

  Arithmetic arithmetic;
  View a_view, b_view;
  const float *a, *b;
  float* out;
};

struct Dropout {
  GW_PORTABLE void operator()(int64_t i) const {
    out[i] = in[i] * DropoutFactor(op.key, op.ratio, op.axis, first_sample, i);
  }

  // With the step's key mixed in.
  DropoutOp op;
  int64_t first_sample;
  const float* in;
  float* out;
};

struct AddBias {
  GW_PORTABLE void operator()(int64_t i) const { out[i] += bias[i % width]; }

  int64_t width;
  const float* bias;
  float* out;
};

}  // namespace gradwire::cuda
