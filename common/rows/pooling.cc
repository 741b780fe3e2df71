#include "common/rows/pooling.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace gradwire {
namespace {

// How many ids ahead a row is asked into the cache.
constexpr size_t kAhead = 24;

// Calls `run` with the width, as a constant if it is a usual one, so that a row takes no loop.
template <typename Run>
void WithWidth(size_t width, Run run) {
  switch (width) {
    case 1:
      return run(std::integral_constant<size_t, 1>());
    case 8:
      return run(std::integral_constant<size_t, 8>());
    case 16:
      return run(std::integral_constant<size_t, 16>());
    default:
      return run(width);
  }
}

// Calls `visit(list's offset, row's offset, factor, width)` for each id. It is about to use that
// row of `rows`.
template <typename Visit>
void ForEachId(const Bags& bags, const float* rows, Visit visit) {
  WithWidth(bags.width, [&](auto width) {
    const absl::Span<const uint32_t> positions = bags.positions, ends = bags.ends;
    const absl::Span<const float> weights = bags.weights;
    const auto visit_id = [&](size_t list, size_t i, float factor) {
      if (i + kAhead < positions.size()) __builtin_prefetch(rows + positions[i + kAhead] * width);
      visit(list * width, positions[i] * width, weights.empty() ? factor : factor * weights[i],
            width);
    };
    if (ends.empty()) {
      for (size_t i = 0; i < positions.size(); ++i) visit_id(i, i, 1);
    }
    for (size_t list = 0, i = 0; list < ends.size(); ++list) {
      float scale = 1;
      if (bags.pooling == v1::Lookup::MEAN) {
        const double total = weights.empty() ? ends[list] - i
                                             : std::accumulate(weights.begin() + i,
                                                               weights.begin() + ends[list], 0.0);
        scale = total == 0 ? 0 : 1 / total;
      }
      for (; i < ends[list]; ++i) visit_id(list, i, scale);
    }
  });
}

inline void AddScaled(const float* __restrict from, float factor, size_t width,
                      float* __restrict to) {
  // Left to itself, the compiler unrolls a constant width into scalars.
  using Four = float __attribute__((vector_size(16), aligned(4), may_alias));
  size_t j = 0;
  for (; j + 4 <= width; j += 4) {
    *reinterpret_cast<Four*>(to + j) += factor * *reinterpret_cast<const Four*>(from + j);
  }
  for (; j < width; ++j) to[j] += factor * from[j];
}

inline void AddProduct(const float* a, const float* b, float factor, size_t width,
                       float* __restrict to) {
  for (size_t j = 0; j < width; ++j) to[j] += factor * a[j] * b[j];
}

}  // namespace

void AddRows(const float* from, float factor, absl::Span<const uint32_t> positions, size_t width,
             float* to) {
  ForEachId({width, positions}, to, [=](size_t source, size_t row, float, size_t size) {
    AddScaled(from + source, factor, size, to + row);
  });
}

void AddStridedRows(const float* from, size_t stride, absl::Span<const uint32_t> positions,
                    size_t width, float* to) {
  WithWidth(width, [&](auto size) {
    for (size_t i = 0; i < positions.size(); ++i) {
      // The processor does not foresee reads that lie far apart.
      if (i + kAhead < positions.size()) {
        __builtin_prefetch(from + (i + kAhead) * stride);
        __builtin_prefetch(to + positions[i + kAhead] * size);
      }
      AddScaled(from + i * stride, 1, size, to + positions[i] * size);
    }
  });
}

void PoolRows(const Bags& bags, const float* rows, float* pooled) {
  const bool squares = bags.pooling == v1::Lookup::SUM_OF_SQUARES;
  if (bags.ends.empty()) {
    return ForEachId(bags, rows, [=](size_t list, size_t row, float, size_t width) {
      std::memcpy(pooled + list, rows + row, width * sizeof(float));
    });
  }
  std::fill_n(pooled, bags.ends.size() * bags.width, 0.0f);
  ForEachId(bags, rows, [=](size_t list, size_t row, float factor, size_t width) {
    if (squares) return AddProduct(rows + row, rows + row, factor * factor, width, pooled + list);
    AddScaled(rows + row, factor, width, pooled + list);
  });
}

void AddRowGradients(const Bags& bags, const float* rows, const float* pooled_gradients,
                     float* gradients) {
  if (bags.ends.empty()) return AddRows(pooled_gradients, 1, bags.positions, bags.width, gradients);
  const bool squares = bags.pooling == v1::Lookup::SUM_OF_SQUARES;
  ForEachId(bags, gradients, [=](size_t list, size_t row, float factor, size_t width) {
    const float* given = pooled_gradients + list;
    if (squares) return AddProduct(given, rows + row, 2 * factor * factor, width, gradients + row);
    AddScaled(given, factor, width, gradients + row);
  });
}

}  // namespace gradwire
