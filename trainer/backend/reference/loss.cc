#include <algorithm>

#include "trainer/backend/reference/kernels.h"

namespace gradwire::reference {

void Run(const LossOp& op, const KernelArgs& args) {
  const double scale = 1.0 / args.step.global_rows;
  for (int64_t row = 0; row < op.rows; ++row) {
    const int64_t first = row * op.width;
    const float* x = args.in(0) + first;
    float* dx = args.out(1) != nullptr ? args.out(1) + first : nullptr;
    double& loss = args.out<double>()[row];
    if (op.loss == Loss::kCrossEntropy) {
      const int64_t label = args.in<int64_t>(1)[row];
      const float* probability = args.in(2) + first;
      // By way of the likeliest class, whose probability cannot underflow.
      const int64_t best = std::max_element(x, x + op.width) - x;
      loss = double{x[best]} - x[label] - std::log(double{probability[best]});
      if (dx == nullptr) continue;
      std::transform(probability, probability + op.width, dx, [=](float p) { return scale * p; });
      dx[label] = scale * (probability[label] - 1.0);
      continue;
    }
    const float* label = args.in(1) + first;
    loss = 0;
    for (int64_t i = 0; i < op.width; ++i) {
      loss += ElementLoss(op.loss, x[i], label[i]) / op.width;
      if (dx != nullptr) dx[i] = scale * ElementLossSlope(op.loss, x[i], label[i]) / op.width;
    }
  }
}

}  // namespace gradwire::reference
