// The two 16-bit floats, which round to the nearest even.

#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "common/base/portable.h"

namespace gradwire {

struct Float16 {
  Float16() = default;
  explicit Float16(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value), magnitude = word & 0x7fffffff;
    if (magnitude >= 0x47800000) {
      bits = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (magnitude < 0x38800000) {
      // Adding 0.5 makes the hardware round to a subnormal's precision.
      bits = std::bit_cast<uint32_t>(std::abs(value) + 0.5f) - 0x3f000000;
    } else {
      bits = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    bits |= word >> 16 & 0x8000;
  }
  explicit operator float() const {
    const uint32_t shifted = uint32_t{bits & 0x7fffu} << 13;
    const float magnitude = shifted >= 0x0f800000   ? std::bit_cast<float>(shifted | 0x7f800000)
                            : shifted >= 0x00800000 ? std::bit_cast<float>(shifted + 0x38000000)
                                                    : static_cast<float>(bits & 0x3ff) * 0x1p-24f;
    return bits & 0x8000 ? -magnitude : magnitude;
  }

  uint16_t bits;
};

struct BFloat16 {
  BFloat16() = default;
  GW_PORTABLE explicit BFloat16(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  GW_PORTABLE explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

}  // namespace gradwire
