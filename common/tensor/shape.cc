#include "common/tensor/shape.h"

#include <functional>
#include <numeric>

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

std::string FormatShape(const Shape& shape) { return "[" + absl::StrJoin(shape, ", ") + "]"; }

}  // namespace gradwire
