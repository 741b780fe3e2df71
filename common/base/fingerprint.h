#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace gradwire {

// XXH3-64. Placement and initial values depend on it, so it never changes. To hash several pieces,
// pass each result as the next seed.
uint64_t Fingerprint(absl::string_view bytes, uint64_t seed = 0);

// Sixteen hexadecimal digits.
std::string ToHex(uint64_t fingerprint);

template <typename T>
absl::string_view AsBytes(absl::Span<T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

}  // namespace gradwire
