// The compressions in plain arithmetic, which shares no code with the product.

#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "absl/types/span.h"
#include "proto/plan.pb.h"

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

inline float LargestOf(absl::Span<const float> values, float least) {
  for (const float value : values) least = std::max(least, std::abs(value));
  return least;
}

// Makes a block's values what they are once they have travelled.
inline void Compress(const v1::PserverProgram& program, absl::Span<float> values) {
  const v1::Compression kind = program.compression();
  const size_t length = kind == v1::COMPRESSION_INT8   ? 256
                        : kind == v1::COMPRESSION_TOPK ? 65536
                                                       : values.size();
  for (size_t first = 0; kind != v1::COMPRESSION_NONE && first < values.size(); first += length) {
    const absl::Span<float> run = values.subspan(first, length);
    if (kind == v1::COMPRESSION_TOPK) {
      std::vector<size_t> order(run.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, {}, [&](size_t i) { return -std::abs(run[i]); });
      for (size_t i = std::ceil(program.kept_fraction() * run.size()); i < run.size(); ++i)
        run[order[i]] = 0;
    }
    const float largest = LargestOf(run, 0x1p-112f), scale = largest / 127;
    // In fp16 the largest is scaled into [2^14, 2^15), and the smallest half is 2^-24.
    for (float& value : run) {
      value = kind == v1::COMPRESSION_INT8   ? scale * std::nearbyint(value / scale)
              : kind == v1::COMPRESSION_FP16 ? RoundTo(value, 11, std::ilogb(largest) - 14 - 24)
                                             : RoundTo(value, 8, -133);
    }
  }
}

// Likewise, after `error` has been added. That becomes what the compression has left out.
inline void CompressWithFeedback(const v1::PserverProgram& program, absl::Span<float> values,
                                 float* error) {
  for (size_t i = 0; i < values.size(); ++i) values[i] = error[i] += values[i];
  Compress(program, values);
  for (size_t i = 0; i < values.size(); ++i) error[i] -= values[i];
}

// Makes the new `weights` of a block those that a pserver keeps, which has sent their change so.
inline void SendChange(const v1::PserverProgram& program, const float* old,
                       absl::Span<float> weights, float* error) {
  for (size_t i = 0; i < weights.size(); ++i) weights[i] -= old[i];
  CompressWithFeedback(program, weights, error);
  for (size_t i = 0; i < weights.size(); ++i) weights[i] += old[i];
}

}  // namespace gradwire::simulation
