#pragma once

#include <memory>

#include "common/base/status.h"

namespace gradwire {

inline constexpr size_t kHugePage = 2 << 20;

// Memory that is freed with its last reference.
using Floats = std::shared_ptr<float[]>;
using ConstFloats = std::shared_ptr<const float[]>;

// Huge pages make streaming through memory up to twice as fast. But on a virtual machine that gives
// free memory back, the first touch of one can take 5 ms, six times as long as that of small ones.
enum class PageSize { kHuge, kSmall };

// `count` zeros, aligned to a cache line. Pages are committed when they are first touched. Only a
// large allocation can have huge ones.
absl::StatusOr<Floats> AllocateHost(size_t count, PageSize pages = PageSize::kHuge);

// `count` rounded up to whole cache lines.
constexpr size_t AlignedCount(size_t count) { return (count + 15) / 16 * 16; }

}  // namespace gradwire
