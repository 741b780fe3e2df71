// Rounding to short floats in plain arithmetic, which shares no code with the product.

#pragma once

#include <algorithm>
#include <cmath>

namespace gradwire::simulation {

// The exponent of the last digit of a number that has `bits` digits and is a multiple of 2^lowest.
inline int UnitOf(float value, int bits, int lowest) {
  return std::max(lowest, value == 0 ? lowest : std::ilogb(value) + 1 - bits);
}

// Rounds to the nearest even such number.
inline float RoundTo(float value, int bits, int lowest) {
  const int unit = UnitOf(value, bits, lowest);
  return std::ldexp(std::nearbyint(std::ldexp(double{value}, -unit)), unit);
}

}  // namespace gradwire::simulation
