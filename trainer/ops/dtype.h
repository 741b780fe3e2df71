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

// What a buffer holds.
struct Contents {
  // A bare number stands for so many floats.
  Contents(int64_t count = 0, DType type = DType::kFloat32) : count(count), type(type) {}  // NOLINT

  size_t bytes() const { return count * SizeOf(type); }
  // Memory is allocated and copied in floats, whatever it holds.
  size_t floats() const { return (bytes() + sizeof(float) - 1) / sizeof(float); }

  int64_t count;
  DType type;
};

}  // namespace gradwire
