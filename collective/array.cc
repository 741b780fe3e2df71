#include "collective/array.h"

#include "common/tensor/shape.h"

namespace gradwire::collective {

size_t SizeOf(DType type) {
  constexpr size_t kSizes[] = {4, 8, 2, 2, 1, 1, 2, 4, 8, 1};
  return kSizes[static_cast<int>(type)];
}

size_t Array::bytes() const { return ElementCount(shape) * SizeOf(type); }

}  // namespace gradwire::collective
