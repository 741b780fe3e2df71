#pragma once

#include <cstdint>

#include "common/base/portable.h"

namespace gradwire {

// The `index`th number of the SplitMix64 sequence that `key` starts. All of training's randomness
// comes from keys and indices, so any part of it can be computed again, anywhere.
GW_PORTABLE uint64_t RandomAt(uint64_t key, uint64_t index) {
  uint64_t x = key + (index + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace gradwire
