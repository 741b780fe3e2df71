#pragma once

#include <bit>
#include <cstdint>

#include "common/base/portable.h"

namespace gradwire::cuda {

// A positive number that others, which must not be negative, are divided by. A GPU has no integer
// division, so this multiplies by a reciprocal (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor(int64_t value = 1)  // NOLINT: it stands for the number.
      : value_(value), shift_(std::bit_width(static_cast<uint64_t>(value - 1))) {
    const auto excess = static_cast<__uint128_t>((uint64_t{1} << shift_) - value);
    magic_ = static_cast<uint64_t>((excess << 64) / value) + 1;
  }

  GW_PORTABLE int64_t value() const { return value_; }

  friend GW_PORTABLE int64_t operator/(int64_t number, const Divisor& by) {
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(number, by.magic_);
#else
    const uint64_t high = static_cast<__uint128_t>(number) * by.magic_ >> 64;
#endif
    return (high + number) >> by.shift_;
  }
  friend GW_PORTABLE int64_t operator%(int64_t number, const Divisor& by) {
    return number - number / by * by.value_;
  }
  friend GW_PORTABLE int64_t operator*(int64_t number, const Divisor& by) {
    return number * by.value_;
  }

 private:
  int64_t value_;
  uint64_t magic_;
  int shift_;
};

}  // namespace gradwire::cuda
