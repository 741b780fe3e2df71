#pragma once

#include <memory>

#include "common/base/status.h"

namespace gradwire {

inline constexpr size_t kHugePage = 2 << 20;

// Memory that is freed with its last reference.
using Floats = std::shared_ptr<float[]>;
using ConstFloats = std::shared_ptr<const float[]>;

// `count` zeros, aligned to a cache line. Pages are committed when they are first touched, and a
// large allocation asks for huge ones, which makes streaming through it up to twice as fast.
absl::StatusOr<Floats> AllocateHost(size_t count);

// `count` rounded up to whole cache lines.
constexpr size_t AlignedCount(size_t count) { return (count + 15) / 16 * 16; }

}  // namespace gradwire
