#include "trainer/ops/loss.h"

#include <algorithm>
#include <cmath>

namespace gradwire {

LossTotals CrossEntropy(absl::Span<const float> logits, absl::Span<const int64_t> labels,
                        double scale, absl::Span<float> gradient) {
  LossTotals totals;
  const int64_t classes = labels.empty() ? 0 : logits.size() / labels.size();
  for (size_t row = 0; row < labels.size(); ++row) {
    const float* x = logits.data() + row * classes;
    const int64_t best = std::max_element(x, x + classes) - x;
    double sum = 0;
    for (int64_t i = 0; i < classes; ++i) sum += std::exp(double{x[i]} - x[best]);
    const double log_sum = std::log(sum);
    totals.loss_sum += log_sum - (double{x[labels[row]]} - x[best]);
    totals.correct += best == labels[row];
    for (int64_t i = 0; i < classes && !gradient.empty(); ++i) {
      const double probability = std::exp(double{x[i]} - x[best] - log_sum);
      gradient[row * classes + i] = scale * (probability - (i == labels[row]));
    }
  }
  return totals;
}

}  // namespace gradwire
