#pragma once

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
    // A fixed count lets the compiler keep the arrays in the kernel's arguments.
    for (int axis = kMaxAxes - 1; axis > 0; --axis) {
      if (axis >= rank) continue;
      at += index % shape[axis] * strides[axis];
      index /= shape[axis];
    }
    return at + index * strides[0];
  }

  int rank;
  int64_t offset;
  int64_t shape[kMaxAxes] = {};
  int64_t strides[kMaxAxes] = {};
};

}  // namespace gradwire::cuda
