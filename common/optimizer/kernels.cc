#include "common/optimizer/kernels.h"

#include <algorithm>
#include <cmath>

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/optimizer/kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

template <typename D>
HWY_INLINE hn::Vec<D> Merge(D d, Gradients gradients, size_t i) {
  const WeightedGradient* part = gradients.begin();
  auto sum = hn::Mul(hn::LoadU(d, part->values + i), hn::Set(d, part->weight));
  while (++part != gradients.end()) {
    sum = hn::Add(sum, hn::Mul(hn::LoadU(d, part->values + i), hn::Set(d, part->weight)));
  }
  return sum;
}

// Updates whole vectors from `i` on, and advances `i`.
template <typename D>
HWY_INLINE bool SgdVectors(D d, const SgdRule rule, Gradients gradients, const SgdBuffers buffers,
                           size_t& i) {
  const auto momentum = hn::Set(d, rule.momentum);
  // x - x is 0 for a finite x and NaN for any other.
  auto poison = hn::Zero(d);
  for (; i + hn::Lanes(d) <= buffers.size; i += hn::Lanes(d)) {
    auto weight = hn::LoadU(d, buffers.weights + i);
    auto change = hn::Mul(Merge(d, gradients, i), hn::Set(d, rule.scale));
    if (rule.weight_decay != 0) {
      change = hn::Add(change, hn::Mul(hn::Set(d, rule.weight_decay), weight));
    }
    if (rule.momentum != 0) {
      const auto velocity = hn::Add(hn::Mul(momentum, hn::LoadU(d, buffers.velocity + i)), change);
      hn::StoreU(velocity, d, buffers.velocity + i);
      change = rule.nesterov ? hn::Add(change, hn::Mul(momentum, velocity)) : velocity;
    }
    weight = hn::Sub(weight, hn::Mul(hn::Set(d, rule.lr), change));
    hn::StoreU(weight, d, buffers.new_weights + i);
    poison = hn::Or(poison, hn::Sub(weight, weight));
  }
  return hn::AllFalse(d, hn::IsNaN(poison));
}

bool Sgd(const SgdRule& rule, Gradients gradients, const SgdBuffers& buffers) {
  size_t i = 0;
  const bool body = SgdVectors(hn::ScalableTag<float>(), rule, gradients, buffers, i);
  const bool tail = SgdVectors(hn::CappedTag<float, 1>(), rule, gradients, buffers, i);
  return body && tail;
}

// Element i goes to sum i % 16 at every width.
double Squares(Gradients gradients, size_t size) {
  constexpr size_t kSums = 16;
  const hn::CappedTag<float, kSums> d;
  double sums[kSums] = {};
  size_t i = 0;
  for (; i + kSums <= size; i += kSums) {
    float merged[kSums];
    for (size_t j = 0; j < kSums; j += hn::Lanes(d)) {
      hn::StoreU(Merge(d, gradients, i + j), d, merged + j);
    }
    for (size_t j = 0; j < kSums; ++j) sums[j] += double{merged[j]} * merged[j];
  }
  for (; i < size; ++i) {
    const double merged = hn::GetLane(Merge(hn::CappedTag<float, 1>(), gradients, i));
    sums[i % kSums] += merged * merged;
  }
  double total = 0;
  for (const double sum : sums) total += sum;
  return total;
}

}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {

HWY_EXPORT(Sgd);
HWY_EXPORT(Squares);

bool ApplySgd(const SgdRule& rule, Gradients gradients, const SgdBuffers& buffers) {
  return HWY_DYNAMIC_DISPATCH(Sgd)(rule, gradients, buffers);
}

double SumOfSquares(Gradients gradients, size_t size) {
  return HWY_DYNAMIC_DISPATCH(Squares)(gradients, size);
}

bool AllFinite(absl::Span<const float> values) {
  return std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); });
}

}  // namespace gradwire
#endif
