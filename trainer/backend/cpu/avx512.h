// What our AVX-512 convolutions share. Only code for x86-64 includes it.

#pragma once

#include <immintrin.h>

#include "common/tensor/half.h"

// Marks a function that runs only where Avx512Suits says so. Its float32 forms use no bf16
// instruction.
#define GW_AVX512 __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512bf16")))

namespace gradwire::cpu {

inline constexpr int64_t kLanes = 16;

// Sixteen elements of either type, as floats.
GW_AVX512 inline __m512 LoadLanes(const float* from) { return _mm512_loadu_ps(from); }
GW_AVX512 inline __m512 LoadLanes(const BFloat16* from) {
  const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return _mm512_castsi512_ps(
      _mm512_maskz_slli_epi32(0xffff, _mm512_maskz_cvtepu16_epi32(0xffff, bits), 16));
}

GW_AVX512 inline void StoreLanes(__m512 values, float* to) { _mm512_storeu_ps(to, values); }
GW_AVX512 inline void StoreLanes(__m512 values, BFloat16* to) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), (__m256i)_mm512_cvtneps_pbh(values));
}

}  // namespace gradwire::cpu
