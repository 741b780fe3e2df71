#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace gradwire {

// The sizes of a row-major tensor's axes.
using Shape = std::vector<int64_t>;

inline constexpr int64_t kMaxElements = int64_t{1} << 40;
inline constexpr size_t kMaxRank = 8;

// Requires positive sizes, and the two limits above.
absl::Status ValidateShape(const Shape& shape);

// Of a valid shape.
int64_t ElementCount(const Shape& shape);

// 0, 1, 2 and so on.
std::vector<int> RowMajor(int rank);
// Of a tensor with no gaps, whose axes `order` lists from the outermost to the innermost.
std::vector<int64_t> StridesInOrder(const Shape& shape, const std::vector<int>& order);

// "[2, 3]".
std::string FormatShape(const Shape& shape);

}  // namespace gradwire
