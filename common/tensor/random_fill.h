#pragma once

#include <cstdint>

#include "absl/types/span.h"

namespace gradwire {

// Sets each element to a number in [-bound, bound) that depends only on `key` and its index. The
// bits are the same on every processor.
void FillUniform(uint64_t key, float bound, absl::Span<float> values);

// Adds those numbers instead.
void AddUniform(uint64_t key, float bound, absl::Span<float> values);

// AddUniform for each row of `values`, with a key for each. A row has 2^24 elements at most.
void AddUniformToRows(absl::Span<const uint64_t> keys, float bound, absl::Span<float> values);

}  // namespace gradwire
