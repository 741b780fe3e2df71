// The operators that only move elements, for floats and for ids.

#pragma once

#include <algorithm>

#include "common/tensor/shape.h"
#include "trainer/ops/ops.h"

namespace gradwire {

// Where row `row` of `shape` begins, a row being a run along the last axis.
inline int64_t RowOffset(const Sizes& shape, const Sizes& strides, int64_t row) {
  int64_t offset = 0;
  for (size_t axis = shape.size() - 1; axis-- > 0; row /= shape[axis]) {
    offset += row % shape[axis] * strides[axis];
  }
  return offset;
}

// One row of a CopyOp, with no zeroing.
template <typename T>
void CopyRow(const CopyOp& op, int64_t row, const T* in, T* out) {
  const int64_t width = op.shape.back(), stride = op.strides.back();
  const int64_t viewed = op.offset + RowOffset(op.shape, op.strides, row), dense = row * width;
  const T scale = op.scale;
  if (op.scatter) {
    for (int64_t i = 0; i < width; ++i) out[viewed + i * stride] = in[dense + i] * scale;
  } else if (stride == 1) {
    for (int64_t i = 0; i < width; ++i) out[dense + i] = in[viewed + i] * scale;
  } else {
    for (int64_t i = 0; i < width; ++i) out[dense + i] = in[viewed + i * stride] * scale;
  }
}

template <typename T>
void Copy(const CopyOp& op, const T* in, T* out) {
  if (op.scatter) std::fill_n(out, op.viewed, T{});
  const int64_t rows = ElementCount(op.shape) / op.shape.back();
  for (int64_t row = 0; row < rows; ++row) CopyRow(op, row, in, out);
}

template <typename T>
void Concat(const ConcatOp& op, const std::vector<const void*>& inputs, T* out) {
  for (int64_t row = 0; row < op.outer; ++row) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      out = std::copy_n(static_cast<const T*>(inputs[i]) + row * op.widths[i], op.widths[i], out);
    }
  }
}

template <typename T>
void Gather(const GatherOp& op, const T* in, const int64_t* ids, T* out) {
  const auto [outer, size, inner] = op.axis;
  for (int64_t row = 0; row < outer; ++row) {
    for (int64_t i = 0; i < op.count; ++i) {
      out = std::copy_n(in + (row * size + ids[i]) * inner, inner, out);
    }
  }
}

}  // namespace gradwire
