// For loops that the compiler vectorizes and OpenMP divides.

#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

#include "common/tensor/half.h"

// Compiles a function for several instruction sets, and picks one when the program starts. That is
// before the sanitizers are ready.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__) && \
    !defined(__SANITIZE_THREAD__)
#define GW_WIDE __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
// The same with fused multiply-adds, which round otherwise.
#define GW_FUSED __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define GW_WIDE
#define GW_FUSED
#endif

namespace gradwire::cpu {

// For where the compiler needs to be told.
using Eight = float __attribute__((vector_size(8 * sizeof(float))));
using LooseEight = float __attribute__((vector_size(8 * sizeof(float)), aligned(4), may_alias));

// The eight floats from any address on.
inline LooseEight& EightAt(float* first) { return *reinterpret_cast<LooseEight*>(first); }
inline const LooseEight& EightAt(const float* first) {
  return *reinterpret_cast<const LooseEight*>(first);
}

// An element of either type. A bf16 is written as its bits, since the vectorizer moves no structs.
inline float Load(const float& from) { return from; }
inline float Load(const BFloat16& from) { return static_cast<float>(from); }
inline void Store(float value, float& to) { to = value; }
inline void Store(float value, BFloat16& to) { to.bits = BFloat16(value).bits; }

// Into how many parts to cut `items` that each touch `floats` floats.
inline int PartsFor(int64_t items, int64_t floats) {
  constexpr int64_t kMinFloats = 1 << 14;
  return std::clamp<int64_t>(std::min(items, items * floats / kMinFloats), 1,
                             omp_get_max_threads());
}

// Calls `work(part, begin, end)` for each part of [0, items), side by side.
template <typename Work>
void ForParts(int parts, int64_t items, const Work& work) {
  if (parts == 1) return work(0, 0, items);
#pragma omp parallel for schedule(static)
  for (int part = 0; part < parts; ++part) {
    work(part, items * part / parts, items * (part + 1) / parts);
  }
}

// The same with `work(begin, end)`, where the cut does not change the result.
template <typename Work>
void ForRanges(int64_t items, int64_t floats, const Work& work) {
  ForParts(PartsFor(items, floats), items,
           [&](int, int64_t begin, int64_t end) { work(begin, end); });
}

}  // namespace gradwire::cpu
