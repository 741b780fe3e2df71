#include "pserver/storage/row_format.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "common/base/random.h"
#include "common/base/raw_vector.h"
#include "common/rows/table_spec.h"
#include "common/tensor/half.h"

namespace gradwire {
namespace {

// Each random number serves this many columns.
constexpr size_t kColumnsPerNumber = sizeof(uint64_t) / sizeof(uint16_t);

// Rounds each value away from zero with a chance that is the fraction which bf16 cannot hold, so
// that the mean result is exact. `noise` has 16 random bits for each. Returns false if one has
// become infinite.
bool RoundStochastically(absl::Span<const float> values, const uint16_t* noise, BFloat16* rounded) {
  constexpr uint16_t kExponent = 0x7f80;
  uint16_t infinite = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const uint16_t bits = (std::bit_cast<uint32_t>(values[i]) + noise[i]) >> 16;
    rounded[i].bits = bits;
    infinite |= (bits & kExponent) == kExponent;
  }
  return infinite == 0;
}

// Fills `noise`, whose size is a multiple of kColumnsPerNumber.
void FillNoise(uint64_t key, absl::Span<uint16_t> noise) {
  for (size_t i = 0; i < noise.size() / kColumnsPerNumber; ++i) {
    const uint64_t bits = RandomAt(key, i);
    std::memcpy(noise.data() + i * kColumnsPerNumber, &bits, sizeof bits);
  }
}

}  // namespace

RowFormat::RowFormat(const v1::TableSpec& spec)
    : width_(spec.width()),
      is_bf16_(spec.type() == v1::ROW_TYPE_BF16),
      value_size_(is_bf16_ ? (width_ + 1) / 2 : width_),
      state_size_(StateSize(spec)),
      rounding_key_(~spec.key()) {}

void RowFormat::Widen(const float* row, float* values) const {
  const auto* stored = reinterpret_cast<const BFloat16*>(row);
  for (size_t i = 0; i < width_; ++i) values[i] = static_cast<float>(stored[i]);
}

void RowFormat::Narrow(const float* values, float* row) const {
  auto* stored = reinterpret_cast<BFloat16*>(row);
  for (size_t i = 0; i < width_; ++i) stored[i] = BFloat16(values[i]);
}

void RowFormat::Round(absl::Span<float> values) const {
  if (!is_bf16_) return;
  for (float& value : values) value = static_cast<float>(BFloat16(value));
}

void RowFormat::ToPage(const v1::RowPage& header, const float* row, float* record) const {
  if (header.weights()) ReadValues(row, std::exchange(record, record + width_));
  if (header.training()) std::copy_n(row + value_size_, state_size_, record);
}

void RowFormat::FromPage(const v1::RowPage& header, const float* record, float* row) const {
  if (header.weights()) WriteValues(std::exchange(record, record + width_), row);
  if (header.training()) std::copy_n(record, state_size_, row + value_size_);
}

bool RowFormat::Update(const RowUpdate& update) const {
  if (is_bf16_) return UpdateBf16(update);
  return ApplyToRows(update.rule, update.gradient, update.rows, width_);
}

// The kernel updates a float32 copy of each row, while later rows are on their way to the cache.
bool RowFormat::UpdateBf16(const RowUpdate& update) const {
  constexpr size_t kAhead = 16, kLine = 16, kMostLines = 8;
  const size_t prefetched = std::min(size(), kLine * kMostLines);
  RawVector<float> exact(width_ + state_size_);
  RawVector<uint16_t> noise((width_ + kColumnsPerNumber - 1) / kColumnsPerNumber *
                            kColumnsPerNumber);
  const uint64_t key = RandomAt(rounding_key_, update.number);
  bool finite = true;
  for (size_t i = 0; i < update.rows.size(); ++i) {
    if (const float* soon = i + kAhead < update.rows.size() ? update.rows[i + kAhead] : nullptr) {
      for (size_t at = 0; at < prefetched; at += kLine) __builtin_prefetch(soon + at);
      __builtin_prefetch(soon + size() - 1);
    }
    float* const row = update.rows[i];
    if (row == nullptr) continue;
    Widen(row, exact.data());
    std::copy_n(row + value_size_, state_size_, exact.data() + width_);
    const WeightedGradient gradient{update.gradient.values + i * width_, update.gradient.weight};
    finite &= ApplyToRows(update.rule, gradient, {exact.data()}, width_);
    std::copy_n(exact.data() + width_, state_size_, row + value_size_);
    FillNoise(RandomAt(key, update.ids[i]), absl::MakeSpan(noise));
    finite &=
        RoundStochastically({exact.data(), width_}, noise.data(), reinterpret_cast<BFloat16*>(row));
  }
  return finite;
}

}  // namespace gradwire
