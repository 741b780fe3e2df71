#include "common/optimizer/kernels.h"

#include <algorithm>
#include <cmath>

#include "common/base/status.h"

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/optimizer/kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// Highway's algorithms must follow its core.
#include <hwy/contrib/dot/dot-inl.h>

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

template <typename D>
HWY_INLINE hn::Vec<D> Merge(D d, Gradients gradients, size_t i) {
  // The sums that stand before the brackets that are open.
  float outer[kMaxOpenBrackets][hn::MaxLanes(D())];
  int depth = 0;
  const WeightedGradient* part = gradients.begin();
  auto sum = hn::Mul(hn::LoadU(d, part->values + i), hn::Set(d, part->weight));
  while (++part != gradients.end()) {
    const auto term = hn::Mul(hn::LoadU(d, part->values + i), hn::Set(d, part->weight));
    if (part->brackets.opens) {
      hn::StoreU(sum, d, outer[depth++]);
      sum = term;
      continue;
    }
    sum = hn::Add(sum, term);
    for (int closed = 0; closed < part->brackets.closes; ++closed)
      sum = hn::Add(hn::LoadU(d, outer[--depth]), sum);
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

  HWY_INLINE Elements(D tag, size_t first)
      : d(tag), i(first), weight(hn::Zero(d)), gradient(weight), poison(weight) {}
  HWY_INLINE bool Finite() const { return hn::AllFalse(d, hn::IsNaN(poison)); }

  HWY_INLINE hn::Vec<D> Times(float factor, hn::Vec<D> x) const {
    return hn::Mul(hn::Set(d, factor), x);
  }
  HWY_INLINE hn::Vec<D> Descend(float lr, hn::Vec<D> direction) const {
    return hn::Sub(weight, Times(lr, direction));
  }
  HWY_INLINE hn::Vec<D> Load(const float* array) const { return hn::LoadU(d, array + i); }
  HWY_INLINE hn::Vec<D> Store(hn::Vec<D> x, float* array) {
    hn::StoreU(x, d, array + i);
    Watch(x);
    return x;
  }
  // From now on Finite is false if `x` is not finite.
  HWY_INLINE void Watch(hn::Vec<D> x) { poison = hn::Or(poison, hn::Sub(x, x)); }
};

// These update the state, and return the new weights.

template <typename D>
HWY_INLINE hn::Vec<D> Step(const Sgd& sgd, float lr, const UpdateBuffers& buffers, Elements<D>& v) {
  if (sgd.momentum == 0) return v.Descend(lr, v.gradient);
  float* velocities = buffers.slots[0];
  const auto velocity =
      v.Store(hn::Add(v.Times(sgd.momentum, v.Load(velocities)), v.gradient), velocities);
  return v.Descend(lr,
                   sgd.nesterov ? hn::Add(v.gradient, v.Times(sgd.momentum, velocity)) : velocity);
}

template <typename D>
HWY_INLINE hn::Vec<D> Step(const Adam& adam, float lr, const UpdateBuffers& buffers,
                           Elements<D>& v) {
  const auto [means, squares] = buffers.slots;
  const auto old_mean = v.Load(means);
  const auto mean =
      v.Store(hn::Add(old_mean, v.Times(adam.mean_gain, hn::Sub(v.gradient, old_mean))), means);
  const auto square = v.Store(hn::Add(v.Times(adam.square_keep, v.Load(squares)),
                                      v.Times(adam.square_gain, hn::Mul(v.gradient, v.gradient))),
                              squares);
  v.weight = v.Times(adam.shrink, v.weight);
  const auto root = hn::Div(hn::Sqrt(square), hn::Set(v.d, adam.root_correction));
  return v.Descend(lr, hn::Div(mean, hn::Add(root, hn::Set(v.d, adam.eps))));
}

template <typename D>
HWY_INLINE hn::Vec<D> Step(const Adagrad& adagrad, float lr, const UpdateBuffers& buffers,
                           Elements<D>& v) {
  float* sums = buffers.slots[0];
  const auto sum = v.Store(hn::Add(v.Load(sums), hn::Mul(v.gradient, v.gradient)), sums);
  return v.Descend(lr, hn::Div(v.gradient, hn::Add(hn::Sqrt(sum), hn::Set(v.d, adagrad.eps))));
}

template <typename D>
HWY_INLINE hn::Vec<D> Step(const Ftrl& ftrl, float lr, const UpdateBuffers& buffers,
                           Elements<D>& v) {
  const auto [sums, linears] = buffers.slots;
  const auto old_sum = v.Load(sums);
  const auto root = hn::Sqrt(v.Store(hn::Add(old_sum, hn::Mul(v.gradient, v.gradient)), sums));
  const auto old_linear = hn::IfThenElse(hn::Eq(old_sum, hn::Zero(v.d)),
                                         v.Times(-ftrl.beta, v.weight), v.Load(linears));
  const auto linear = v.Store(hn::Sub(hn::Add(old_linear, v.Times(lr, v.gradient)),
                                      hn::Mul(hn::Sub(root, hn::Sqrt(old_sum)), v.weight)),
                              linears);
  const auto l1 = hn::Set(v.d, ftrl.l1);
  const auto excess = hn::Sub(hn::CopySign(l1, linear), linear);
  return hn::IfThenElseZero(hn::Gt(hn::Abs(linear), l1),
                            hn::Div(excess, hn::Add(root, hn::Set(v.d, ftrl.beta + ftrl.l2))));
}

// What is left of row-wise Adagrad once a row's sum is known.
struct DividedGradient {
  float divisor;
};

template <typename D>
HWY_INLINE hn::Vec<D> Step(const DividedGradient& divided, float lr, const UpdateBuffers&,
                           Elements<D>& v) {
  return v.Descend(lr, hn::Div(v.gradient, hn::Set(v.d, divided.divisor)));
}

// Loads the weights at `v.i`, and their gradient after clipping and decay.
template <typename D>
HWY_INLINE void LoadVector(const UpdateRule& rule, Gradients gradients, const float* weights,
                           Elements<D>& v) {
  v.weight = v.Load(weights);
  v.gradient = v.Times(rule.scale, Merge(v.d, gradients, v.i));
  if (rule.weight_decay != 0)
    v.gradient = hn::Add(v.gradient, v.Times(rule.weight_decay, v.weight));
}

// Updates whole vectors from `v.i` on. The arguments are copies, so that the stores cannot alias
// them.
template <typename D, typename Kind>
HWY_INLINE void UpdateVectors(const Kind kind, const UpdateRule rule, Gradients gradients,
                              const UpdateBuffers buffers, Elements<D>& v) {
  for (; v.i + hn::Lanes(v.d) <= buffers.size; v.i += hn::Lanes(v.d)) {
    LoadVector(rule, gradients, buffers.weights, v);
    v.Store(Step(kind, rule.lr, buffers, v), buffers.new_weights);
  }
}

// A sum of squares is gathered in this many parts at every vector width. Element i goes to part
// i % kSums.
constexpr size_t kSums = 16;

// Updates one row, which is a whole number of vectors.
template <typename D, typename Kind>
HWY_INLINE void UpdateRow(const Kind kind, const UpdateRule& rule, Gradients gradient,
                          const UpdateBuffers row, Elements<D>& v) {
  v.i = 0;
  UpdateVectors(kind, rule, gradient, row, v);
}

template <typename D>
HWY_INLINE void UpdateRow(const RowwiseAdagrad adagrad, const UpdateRule& rule, Gradients gradient,
                          const UpdateBuffers row, Elements<D>& v) {
  float parts[kSums] = {};
  for (v.i = 0; v.i < row.size; v.i += hn::Lanes(v.d)) {
    LoadVector(rule, gradient, row.weights, v);
    float* const part = parts + v.i % kSums;
    hn::StoreU(hn::Add(hn::LoadU(v.d, part), hn::Mul(v.gradient, v.gradient)), v.d, part);
  }
  float squares = 0;
  for (size_t i = 0; i < std::min(row.size, kSums); ++i) squares += parts[i];
  const float sum = *row.slots[0] += squares / row.size;
  v.Watch(hn::Set(v.d, sum));
  UpdateRow(DividedGradient{std::sqrt(sum) + adagrad.eps}, rule, gradient, row, v);
}

// Classes and not lambdas, which would lose the instruction set.
struct RunUpdater {
  template <typename Kind>
  bool operator()(const Kind& kind) const {
    Elements body(hn::ScalableTag<float>(), 0);
    UpdateVectors(kind, rule, gradients, buffers, body);
    Elements tail(hn::CappedTag<float, 1>(), body.i);
    UpdateVectors(kind, rule, gradients, buffers, tail);
    return body.Finite() && tail.Finite();
  }
  // CheckDenseOptimizer keeps this optimizer from tensors.
  bool operator()(const RowwiseAdagrad&) const {
    CheckFailed("the optimizer is a dense one", __FILE__, __LINE__);
  }

  const UpdateRule& rule;
  Gradients gradients;
  const UpdateBuffers& buffers;
};

struct RowUpdater {
  template <typename Kind>
  bool operator()(const Kind& kind) const {
    const hn::CappedTag<float, kSums> whole;
    if (width % hn::Lanes(whole) == 0) return Run(whole, kind, rule);
    if (width % 4 == 0) return Run(hn::CappedTag<float, 4>(), kind, rule);
    return Run(hn::CappedTag<float, 1>(), kind, rule);
  }

  template <typename D, typename Kind>
  HWY_INLINE bool Run(D d, const Kind kind, const UpdateRule own_rule) const {
    constexpr size_t kAhead = 16, kLine = 16, kMostLines = 4;
    const size_t wanted = std::min((1 + slots) * width, kLine * kMostLines);
    Elements v(d, 0);
    for (size_t i = 0; i < rows.size(); ++i) {
      const float* soon = i + kAhead < rows.size() ? rows[i + kAhead] : nullptr;
      for (size_t at = 0; soon != nullptr && at < wanted; at += kLine)
        __builtin_prefetch(soon + at);
      if (std::is_same_v<Kind, RowwiseAdagrad> && soon != nullptr) __builtin_prefetch(soon + width);
      float* row = rows[i];
      if (row == nullptr) continue;
      const WeightedGradient own{gradient.values + i * width, gradient.weight};
      UpdateRow(kind, own_rule, {&own, 1}, {row, row, {row + width, row + slots * width}, width},
                v);
    }
    return v.Finite();
  }

  const UpdateRule& rule;
  size_t slots;
  WeightedGradient gradient;
  absl::Span<float* const> rows;
  size_t width;
};

bool Update(const UpdateRule& rule, Gradients gradients, const UpdateBuffers& buffers) {
  return std::visit(RunUpdater{rule, gradients, buffers}, rule.kind);
}

bool UpdateRows(const UpdateRule& rule, WeightedGradient gradient, absl::Span<float* const> rows,
                size_t width) {
  return std::visit(RowUpdater{rule, rule.slots(), gradient, rows, width}, rule.kind);
}

void WriteMerged(Gradients gradients, float scale, absl::Span<float> merged) {
  const hn::ScalableTag<float> d;
  size_t i = 0;
  for (; i + hn::Lanes(d) <= merged.size(); i += hn::Lanes(d))
    hn::StoreU(hn::Mul(hn::Set(d, scale), Merge(d, gradients, i)), d, merged.data() + i);
  for (; i < merged.size(); ++i)
    merged[i] = scale * hn::GetLane(Merge(hn::CappedTag<float, 1>(), gradients, i));
}

double Squares(Gradients gradients, size_t size) {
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

double QuickSquares(absl::Span<const float> values) {
  // A float32 sum of more would lose digits.
  constexpr size_t kRun = 4096;
  double total = 0;
  for (size_t i = 0; i < values.size(); i += kRun) {
    const absl::Span<const float> run = values.subspan(i, kRun);
    total += hn::Dot::Compute<0>(hn::ScalableTag<float>(), run.data(), run.data(), run.size());
  }
  return total;
}

}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {

HWY_EXPORT(Update);
HWY_EXPORT(UpdateRows);
HWY_EXPORT(WriteMerged);
HWY_EXPORT(Squares);
HWY_EXPORT(QuickSquares);

size_t UpdateRule::slots() const {
  if (const auto* sgd = std::get_if<Sgd>(&kind)) return sgd->momentum != 0;
  if (std::holds_alternative<RowwiseAdagrad>(kind)) return 0;
  return std::holds_alternative<Adagrad>(kind) ? 1 : 2;
}

bool ApplyUpdate(const UpdateRule& rule, Gradients gradients, const UpdateBuffers& buffers) {
  return HWY_DYNAMIC_DISPATCH(Update)(rule, gradients, buffers);
}

bool ApplyToRows(const UpdateRule& rule, WeightedGradient gradient, absl::Span<float* const> rows,
                 size_t width) {
  return HWY_DYNAMIC_DISPATCH(UpdateRows)(rule, gradient, rows, width);
}

double SumOfSquares(Gradients gradients, size_t size) {
  return HWY_DYNAMIC_DISPATCH(Squares)(gradients, size);
}

double QuickSumOfSquares(absl::Span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(QuickSquares)(values);
}

void Merge(Gradients gradients, float scale, absl::Span<float> merged) {
  HWY_DYNAMIC_DISPATCH(WriteMerged)(gradients, scale, merged);
}

bool AllFinite(absl::Span<const float> values) {
  return std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); });
}

}  // namespace gradwire
#endif
