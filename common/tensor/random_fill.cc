#include "common/tensor/random_fill.h"

#include <algorithm>

#include "common/base/random.h"

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/tensor/random_fill.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// MurmurHash3's finalizer.
template <typename D>
HWY_INLINE hn::Vec<D> Scramble(D d, hn::Vec<D> x) {
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(d, 0x85ebca6b));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<13>(x)), hn::Set(d, 0xc2b2ae35));
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

// Fills whole vectors from `i` on, and returns where it stopped.
template <typename D>
HWY_INLINE size_t FillVectors(D d, uint64_t key, float bound, bool add, absl::Span<float> values,
                              size_t i) {
  const hn::RebindToUnsigned<D> du;
  const hn::RebindToSigned<D> di;
  float* data = values.data();
  for (; i + hn::Lanes(d) <= values.size(); i += hn::Lanes(d)) {
    auto bits = Scramble(du, hn::Add(hn::Iota(du, 0), hn::Set(du, static_cast<uint32_t>(key + i))));
    bits = Scramble(du, hn::Xor(bits, hn::Set(du, static_cast<uint32_t>(key >> 32))));
    const auto whole = hn::ConvertTo(d, hn::ShiftRight<8>(hn::BitCast(di, bits)));
    const auto value = hn::Mul(whole, hn::Set(d, bound * 0x1p-23f));
    hn::StoreU(add ? hn::Add(hn::LoadU(d, data + i), value) : value, d, data + i);
  }
  return i;
}

HWY_INLINE void FillRun(uint64_t key, float bound, bool add, absl::Span<float> values) {
  const size_t tail = FillVectors(hn::ScalableTag<float>(), key, bound, add, values, 0);
  FillVectors(hn::CappedTag<float, 1>(), key, bound, add, values, tail);
}

void FillOneRun(uint64_t key, float bound, bool add, absl::Span<float> values) {
  FillRun(key, bound, add, values);
}

void AddToRows(absl::Span<const uint64_t> keys, float bound, absl::Span<float> values) {
  const size_t width = values.size() / keys.size();
  for (size_t i = 0; i < keys.size(); ++i)
    FillRun(RandomAt(keys[i], 0), bound, true, {values.data() + i * width, width});
}

}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {

HWY_EXPORT(FillOneRun);
HWY_EXPORT(AddToRows);

// A run has a key of its own, which keeps the counters within 32 bits.
static void Fill(uint64_t key, float bound, bool add, absl::Span<float> values) {
  constexpr size_t kRun = 1 << 24;
  for (size_t first = 0; first < values.size(); first += kRun) {
    const auto fill_run = HWY_DYNAMIC_DISPATCH(FillOneRun);
    fill_run(RandomAt(key, first / kRun), bound, add, values.subspan(first, kRun));
  }
}

void FillUniform(uint64_t key, float bound, absl::Span<float> values) {
  Fill(key, bound, false, values);
}

void AddUniform(uint64_t key, float bound, absl::Span<float> values) {
  Fill(key, bound, true, values);
}

void AddUniformToRows(absl::Span<const uint64_t> keys, float bound, absl::Span<float> values) {
  const auto add_to_rows = HWY_DYNAMIC_DISPATCH(AddToRows);
  if (!keys.empty()) add_to_rows(keys, bound, values);
}

}  // namespace gradwire
#endif
