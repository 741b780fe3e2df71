#pragma once

#include <string>
#include <vector>

#include "common/tensor/shape.h"
#include "trainer/ops/ops.h"

namespace gradwire {

// A named value of a Program: what it is, and where it lies in a Graph.
struct Value {
  static constexpr int kUnbatched = -1;

  Shape shape;
  bool ids = false;
  // It is a list input, whose buffer holds nothing.
  bool list = false;
  // The axis along which the samples lie. It may have been joined with other axes, and then
  // `batch_stride` positions in a row belong to one sample.
  int batch_axis = kUnbatched;
  int64_t batch_stride = 1;

  int buffer = 0;
  // It fills its buffer, with the axes in any order. So a transposition moves nothing, and images
  // stay channels-last from one convolution to the next.
  Sizes strides;

  int rank() const { return shape.size(); }
  bool batched() const { return batch_axis != kUnbatched; }
  int64_t count() const { return ElementCount(shape); }
  // As if it were row-major: around one axis, and around a batch of `rows` samples.
  Around AroundAxis(int axis) const;
  Around AroundSamples(int64_t rows) const;
  // Its axes, from the slowest in memory to the fastest.
  std::vector<int> Order() const;
  // With axes of size 1 in front.
  Value WithRank(int rank) const;
  // Of size 1.
  Value WithoutAxis(int axis) const;
  // "[batch, 3]".
  std::string Describe() const;

  // Counts a negative axis from the end.
  absl::StatusOr<int> Axis(int64_t axis) const;
  // The same for an axis along which an operator combines or picks elements.
  absl::StatusOr<int> AxisWithinSample(int64_t axis) const;
};

// The type of an elementwise result, with no buffer yet.
absl::StatusOr<Value> Broadcast(const Value& a, const Value& b);

absl::Status MixesSamples(const Value& value);

}  // namespace gradwire
