#include "common/tensor/shape.h"

#include <functional>
#include <numeric>
#include <utility>

#include "absl/strings/str_join.h"

namespace gradwire {

absl::Status ValidateShape(const Shape& shape) {
  if (shape.size() > kMaxRank) return Invalid("a shape has at most ", kMaxRank, " axes");
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 1) return Invalid("shape ", FormatShape(shape), " has a size below 1");
    if (size > kMaxElements / count) {
      return Invalid("shape ", FormatShape(shape), " has more than 2^40 elements");
    }
    count *= size;
  }
  return absl::OkStatus();
}

int64_t ElementCount(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::vector<int> RowMajor(int rank) {
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

std::vector<int64_t> StridesInOrder(const Shape& shape, const std::vector<int>& order) {
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = std::exchange(stride, stride * shape[*axis]);
  }
  return strides;
}

std::string FormatShape(const Shape& shape) { return "[" + absl::StrJoin(shape, ", ") + "]"; }

}  // namespace gradwire
