#pragma once

#include "trainer/backend/cuda/bodies/view.h"

namespace gradwire::cuda {

// One call for each element of the view.
struct Copy {
  GW_PORTABLE void operator()(int64_t i) const {
    out[scatter ? view[i] : i] = in[scatter ? i : view[i]] * scale;
  }

  View view;
  bool scatter;
  const float* in;
  float* out;
  float scale = 1;
};

// One call for each element of y or dy. Going back, the first of the equal ids in `order` adds up
// the rows of them all.
struct Gather {
  GW_PORTABLE void operator()(int64_t i) const {
    const int64_t inner = op.axis.inner, column = i % inner, outer = i / inner / op.count;
    int64_t at = i / inner % op.count;
    const int64_t id = ids[op.backward ? order[at] : at];
    const int64_t x = (outer * op.axis.size + id) * inner + column;
    if (!op.backward) {
      out[i] = in[x];
    } else if (at == 0 || ids[order[at - 1]] != id) {
      float sum = 0;
      for (; at < op.count && ids[order[at]] == id; ++at) {
        sum += in[(outer * op.count + order[at]) * inner + column];
      }
      out[x] = sum;
    }
  }

  GatherOp op;
  const float* in;
  const int64_t *ids, *order;
  float* out;
};

// Pads channels-last images with zeros, or crops them. One call for each element of the output.
struct Reframe {
  GW_PORTABLE void operator()(int64_t i) const {
    const int64_t pixel = i / channels, image = pixel / width.out / height.out;
    const int64_t y = height.Source(pixel / width.out % height.out, 0);
    const int64_t x = width.Source(pixel % width.out, 0);
    const bool inside = height.Inside(y) && width.Inside(x);
    out[i] = inside ? in[((image * height.in + y) * width.in + x) * channels + i % channels] : 0;
  }

  int64_t channels;
  Sweep height, width;
  const float* in;
  float* out;
};

}  // namespace gradwire::cuda
