// The types of a buffer's elements.

#pragma once

#include <cstddef>
#include <cstdint>

#include "common/base/portable.h"

namespace gradwire {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat64, kInt64 };

GW_PORTABLE size_t SizeOf(DType type) {
  return type == DType::kBFloat16 ? 2 : type == DType::kFloat32 ? 4 : 8;
}

}  // namespace gradwire
