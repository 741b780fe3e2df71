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

template <typename D>
struct Elements {
  D d;
  size_t i;
  hn::Vec<D> weight;
  hn::Vec<D> gradient;
  // x - x is 0 for a finite x and NaN for any other.
  hn::Vec<D> poison;

  HWY_INLINE hn::Vec<D> Times(float factor, hn::Vec<D> x) const {
    return hn::Mul(hn::Set(d, factor), x);
  }
  HWY_INLINE hn::Vec<D> Load(const float* array) const { return hn::LoadU(d, array + i); }
  HWY_INLINE hn::Vec<D> Store(hn::Vec<D> x, float* array) {
    hn::StoreU(x, d, array + i);
    poison = hn::Or(poison, hn::Sub(x, x));
    return x;
  }
};

// These update the state, and return what the rate multiplies.

template <typename D>
HWY_INLINE hn::Vec<D> Direction(const Sgd& sgd, const UpdateBuffers& buffers, Elements<D>& v) {
  if (sgd.momentum == 0) return v.gradient;
  float* velocities = buffers.slots[0];
  const auto velocity =
      v.Store(hn::Add(v.Times(sgd.momentum, v.Load(velocities)), v.gradient), velocities);
  return sgd.nesterov ? hn::Add(v.gradient, v.Times(sgd.momentum, velocity)) : velocity;
}

template <typename D>
HWY_INLINE hn::Vec<D> Direction(const Adam& adam, const UpdateBuffers& buffers, Elements<D>& v) {
  const auto [means, squares] = buffers.slots;
  const auto old_mean = v.Load(means);
  const auto mean =
      v.Store(hn::Add(old_mean, v.Times(adam.mean_gain, hn::Sub(v.gradient, old_mean))), means);
  const auto square = v.Store(hn::Add(v.Times(adam.square_keep, v.Load(squares)),
                                      v.Times(adam.square_gain, hn::Mul(v.gradient, v.gradient))),
                              squares);
  v.weight = v.Times(adam.shrink, v.weight);
  const auto root = hn::Div(hn::Sqrt(square), hn::Set(v.d, adam.root_correction));
  return hn::Div(mean, hn::Add(root, hn::Set(v.d, adam.eps)));
}

template <typename D>
HWY_INLINE hn::Vec<D> Direction(const Adagrad& adagrad, const UpdateBuffers& buffers,
                                Elements<D>& v) {
  float* sums = buffers.slots[0];
  const auto sum = v.Store(hn::Add(v.Load(sums), hn::Mul(v.gradient, v.gradient)), sums);
  return hn::Div(v.gradient, hn::Add(hn::Sqrt(sum), hn::Set(v.d, adagrad.eps)));
}

// Updates whole vectors from `next` on, and advances it. The arguments are copies, so that the
// stores cannot alias them.
template <typename D, typename Kind>
HWY_INLINE bool UpdateVectors(D d, const Kind kind, const UpdateRule rule, Gradients gradients,
                              const UpdateBuffers buffers, size_t& next) {
  Elements<D> v{d, next, hn::Zero(d), hn::Zero(d), hn::Zero(d)};
  for (; v.i + hn::Lanes(d) <= buffers.size; v.i += hn::Lanes(d)) {
    v.weight = v.Load(buffers.weights);
    v.gradient = v.Times(rule.scale, Merge(d, gradients, v.i));
    if (rule.weight_decay != 0)
      v.gradient = hn::Add(v.gradient, v.Times(rule.weight_decay, v.weight));
    const auto direction = Direction(kind, buffers, v);
    v.Store(hn::Sub(v.weight, v.Times(rule.lr, direction)), buffers.new_weights);
  }
  next = v.i;
  return hn::AllFalse(d, hn::IsNaN(v.poison));
}

template <typename Kind>
bool UpdateAs(const Kind& kind, const UpdateRule& rule, Gradients gradients,
              const UpdateBuffers& buffers) {
  size_t next = 0;
  const bool body = UpdateVectors(hn::ScalableTag<float>(), kind, rule, gradients, buffers, next);
  const bool tail = UpdateVectors(hn::CappedTag<float, 1>(), kind, rule, gradients, buffers, next);
  return body && tail;
}

bool Update(const UpdateRule& rule, Gradients gradients, const UpdateBuffers& buffers) {
  if (const auto* adam = std::get_if<Adam>(&rule.kind))
    return UpdateAs(*adam, rule, gradients, buffers);
  if (const auto* sgd = std::get_if<Sgd>(&rule.kind))
    return UpdateAs(*sgd, rule, gradients, buffers);
  return UpdateAs(std::get<Adagrad>(rule.kind), rule, gradients, buffers);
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

HWY_EXPORT(Update);
HWY_EXPORT(Squares);

size_t UpdateRule::slots() const {
  if (const auto* sgd = std::get_if<Sgd>(&kind)) return sgd->momentum != 0;
  return std::holds_alternative<Adam>(kind) ? 2 : 1;
}

bool ApplyUpdate(const UpdateRule& rule, Gradients gradients, const UpdateBuffers& buffers) {
  return HWY_DYNAMIC_DISPATCH(Update)(rule, gradients, buffers);
}

double SumOfSquares(Gradients gradients, size_t size) {
  return HWY_DYNAMIC_DISPATCH(Squares)(gradients, size);
}

bool AllFinite(absl::Span<const float> values) {
  return std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); });
}

}  // namespace gradwire
#endif
