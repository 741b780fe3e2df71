#include "trainer/ops/value.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace gradwire {

Around Value::AroundAxis(int axis) const {
  return {ElementCount({shape.begin(), shape.begin() + axis}), shape[axis],
          ElementCount({shape.begin() + axis + 1, shape.end()})};
}

Around Value::AroundSamples(int64_t rows) const {
  if (!batched()) return {.inner = count()};
  const int64_t inner = AroundAxis(batch_axis).inner * batch_stride;
  return {count() / rows / inner, rows, inner};
}

std::vector<int> Value::Order() const {
  std::vector<int> order = RowMajor(rank());
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return strides[a] > strides[b]; });
  return order;
}

Value Value::WithRank(int wanted) const {
  Value value = *this;
  const int added = wanted - rank();
  value.shape.insert(value.shape.begin(), added, 1);
  value.strides.insert(value.strides.begin(), added, count());
  if (batched()) value.batch_axis += added;
  return value;
}

Value Value::WithoutAxis(int axis) const {
  Value value = *this;
  value.shape.erase(value.shape.begin() + axis);
  value.strides.erase(value.strides.begin() + axis);
  if (batch_axis > axis) --value.batch_axis;
  return value;
}

std::string Value::Describe() const {
  std::vector<std::string> sizes(rank());
  for (int i = 0; i < rank(); ++i) sizes[i] = i == batch_axis ? "batch" : absl::StrCat(shape[i]);
  return "[" + absl::StrJoin(sizes, ", ") + "]";
}

absl::StatusOr<int> Value::Axis(int64_t axis) const {
  if (axis < -rank() || axis >= rank()) return Invalid(Describe(), " has no axis ", axis);
  return axis < 0 ? axis + rank() : axis;
}

absl::StatusOr<int> Value::AxisWithinSample(int64_t axis) const {
  GW_ASSIGN_OR_RETURN(const int index, Axis(axis));
  if (index == batch_axis) return MixesSamples(*this);
  return index;
}

absl::StatusOr<Value> Broadcast(const Value& left, const Value& right) {
  const int rank = std::max(left.rank(), right.rank());
  const Value a = left.WithRank(rank), b = right.WithRank(rank);
  Value out = a.batched() ? a : b;
  const Value& other = a.batched() ? b : a;
  bool fits = !other.batched() ||
              (other.batch_axis == out.batch_axis && other.batch_stride == out.batch_stride &&
               other.shape[out.batch_axis] == out.shape[out.batch_axis]);
  for (int axis = 0; axis < rank; ++axis) {
    if (axis == out.batch_axis) {
      fits &= other.batched() || other.shape[axis] == 1;
    } else {
      fits &= a.shape[axis] == b.shape[axis] || a.shape[axis] == 1 || b.shape[axis] == 1;
      out.shape[axis] = std::max(a.shape[axis], b.shape[axis]);
    }
  }
  if (!fits) return Invalid(left.Describe(), " and ", right.Describe(), " do not broadcast");
  GW_RETURN_IF_ERROR(ValidateShape(out.shape));
  return out;
}

absl::Status MixesSamples(const Value& value) {
  return Invalid("it works across the batch axis of ", value.Describe(),
                 ", so its result would depend on how trainers divide the batch");
}

}  // namespace gradwire
