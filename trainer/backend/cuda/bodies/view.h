#pragma once

#include "trainer/backend/cuda/bodies/divisor.h"
#include "trainer/ops/ops.h"

namespace gradwire::cuda {

// A shape with strides, in a form that can be passed to a kernel.
struct View {
  static constexpr int kMaxAxes = 8;

  View(const Sizes& sizes, const Sizes& steps, int64_t offset = 0)
      : rank(sizes.size()), offset(offset) {
    for (int axis = 0; axis < rank; ++axis) {
      shape[axis] = sizes[axis];
      strides[axis] = steps[axis];
    }
  }

  // Where the element lies that is at `index` in row-major order.
  GW_PORTABLE int64_t operator[](int64_t index) const {
    int64_t at = offset;
    for (int axis = rank - 1; axis > 0; --axis) {
      at += index % shape[axis] * strides[axis];
      index = index / shape[axis];
    }
    return at + index * strides[0];
  }

  // Whether neighbouring elements of a row are one and the same.
  GW_PORTABLE bool repeats() const { return strides[rank - 1] == 0; }

  int rank;
  int64_t offset;
  Divisor shape[kMaxAxes];
  int64_t strides[kMaxAxes] = {};
};

}  // namespace gradwire::cuda
