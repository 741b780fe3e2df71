#pragma once

#include "trainer/ops/ops.h"

namespace gradwire::cuda {

// Two reductions at once.
struct Pair {
  double a, b;
};

// The line, along the middle axis, that an element is on.
GW_PORTABLE int64_t LineOf(const Around& axis, int64_t index) {
  return index / (axis.size * axis.inner) * axis.inner + index % axis.inner;
}

// One level of a reduction: [outer, size, inner] -> [outer, parts, inner], with one call for each
// output. Part p takes every `parts`th element from p on, so neighbouring threads read neighbours.
struct Reduce {
  struct Source {
    enum Kind {
      // The sums of a and of a * b.
      kSums,
      // The largest a and the largest b.
      kLargest,
      // The sum of exp(a - the line's `largest`).
      kExponentials,
      // The sum of the losses of a against the labels b.
      kLosses,
    };

    Kind kind = kSums;
    const float *a = nullptr, *b = nullptr;
    const Pair* largest = nullptr;
    Loss loss = Loss::kMse;
  };

  GW_PORTABLE Pair Load(int64_t i, int64_t line) const {
    if (earlier != nullptr) return earlier[i];
    const double a = source.a[i];
    if (source.kind == Source::kExponentials)
      return {std::exp(float(a - source.largest[line].a)), 0};
    const double b = source.b[i];
    if (source.kind == Source::kLosses) return {ElementLoss(source.loss, a, b), 0};
    return {a, source.kind == Source::kSums ? a * b : b};
  }

  GW_PORTABLE void operator()(int64_t index) const {
    const int64_t column = index % axis.inner, row = index / axis.inner, outer = row / parts;
    const int64_t first = outer * axis.size * axis.inner + column,
                  line = outer * axis.inner + column;
    Pair total = Load(first + row % parts * axis.inner, line);
    for (int64_t i = row % parts + parts; i < axis.size; i += parts) {
      const Pair next = Load(first + i * axis.inner, line);
      total = source.kind == Source::kLargest
                  ? Pair{next.a > total.a ? next.a : total.a, next.b > total.b ? next.b : total.b}
                  : Pair{total.a + next.a, total.b + next.b};
    }
    out[index] = total;
  }

  Around axis;
  int64_t parts;
  Source source;
  // The level before, which is read instead of the source.
  const Pair* earlier;
  Pair* out;
};

// One call for each line. One of the two outputs is null.
struct StoreSums {
  GW_PORTABLE void operator()(int64_t i) const {
    if (scaled != nullptr) {
      scaled[i] = sums[i].a * scale;
    } else {
      both[i] = sums[i].a;
      both[lines + i] = sums[i].b;
    }
  }

  int64_t lines;
  const Pair* sums;
  double* both;
  float* scaled = nullptr;
  float scale = 1;
};

}  // namespace gradwire::cuda
