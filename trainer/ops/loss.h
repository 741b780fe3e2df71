#pragma once

#include <cstdint>

#include "absl/types/span.h"

namespace gradwire {

struct LossTotals {
  double loss_sum = 0;
  // The rows whose first largest logit is their label's.
  int64_t correct = 0;
};

// Softmax cross entropy of `logits` [rows, classes] against labels in [0, classes). Unless
// `gradient` is empty, it receives the derivative of scale * loss_sum.
LossTotals CrossEntropy(absl::Span<const float> logits, absl::Span<const int64_t> labels,
                        double scale = 1, absl::Span<float> gradient = {});

}  // namespace gradwire
