#include "common/plan/codec.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/fingerprint.h"
#include "common/base/raw_vector.h"
#include "common/base/report.h"
#include "common/tensor/half.h"

namespace gradwire {
namespace {

// The power of two that puts the largest finite magnitude in [2^14, 2^15). Unscaled, most gradients
// would be too small for a half.
float ScaleOf(absl::Span<const float> values) {
  int32_t exponent = 0;
  for (const float value : values) {
    const int32_t own = std::bit_cast<int32_t>(value) >> 23 & 0xff;
    exponent = std::max(exponent, own == 0xff ? 0 : own);
  }
  return std::bit_cast<float>(std::max(1, exponent - 14) << 23);
}

template <typename Half>
void Narrow(absl::Span<const float> values, float factor, uint16_t* out) {
  for (size_t i = 0; i < values.size(); ++i) out[i] = Half(values[i] * factor).bits;
}

// In tiles, since the payload may lie in unaligned pieces.
template <typename Half>
void Widen(PayloadReader& reader, float factor, absl::Span<float> values) {
  constexpr size_t kTile = 4096;
  Half tile[kTile];
  for (size_t first = 0; first < values.size(); first += kTile) {
    const size_t count = std::min(kTile, values.size() - first);
    reader.CopyTo(tile, count * sizeof(Half));
    for (size_t i = 0; i < count; ++i) values[first + i] = static_cast<float>(tile[i]) * factor;
  }
}

// Orders floats by magnitude, with infinity and NaN above all others.
int32_t MagnitudeOf(float value) { return std::bit_cast<int32_t>(value) & INT32_MAX; }

constexpr size_t kInt8Run = 256;

void ToInt8(absl::Span<const float> values, char* out) {
  for (size_t first = 0; first < values.size(); first += kInt8Run) {
    const absl::Span<const float> run = values.subspan(first, kInt8Run);
    int32_t largest = 0;
    for (const float value : run) largest = std::max(largest, MagnitudeOf(value));
    const float scale = std::bit_cast<float>(largest) / 127;
    std::memcpy(out, &scale, sizeof scale);
    out += sizeof scale;
    std::fill_n(out, run.size(), 0);
    // Adding this and taking it away again rounds to a whole number.
    constexpr float kRounder = 0x1.8p23f;
    const size_t count = std::isnormal(scale) ? run.size() : 0;
    for (size_t i = 0; i < count; ++i)
      out[i] = static_cast<char>(static_cast<int32_t>(run[i] / scale + kRounder - kRounder));
    out += run.size();
  }
}

void FromInt8(PayloadReader& reader, absl::Span<float> values) {
  for (size_t first = 0; first < values.size(); first += kInt8Run) {
    const absl::Span<float> run = values.subspan(first, kInt8Run);
    float scale = 0;
    int8_t levels[kInt8Run];
    reader.CopyTo(&scale, sizeof scale);
    reader.CopyTo(levels, run.size());
    for (size_t i = 0; i < run.size(); ++i) run[i] = scale * static_cast<float>(levels[i]);
  }
}

constexpr size_t kTopKRun = 1 << 16;

struct KeptElement {
  uint16_t position;
  BFloat16 value;
};

size_t CountKept(size_t run, double fraction) {
  return std::ceil(fraction * static_cast<double>(run));
}

void ToTopK(absl::Span<const float> values, double fraction, char* out) {
  RawVector<int32_t> magnitudes;
  for (size_t first = 0; first < values.size(); first += kTopKRun) {
    const absl::Span<const float> run = values.subspan(first, kTopKRun);
    magnitudes.resize(run.size());
    std::ranges::transform(run, magnitudes.begin(), MagnitudeOf);
    const auto last_kept = magnitudes.begin() + CountKept(run.size(), fraction) - 1;
    std::nth_element(magnitudes.begin(), last_kept, magnitudes.end(), std::greater());
    const int32_t least = *last_kept;
    auto equals = std::count(magnitudes.begin(), last_kept + 1, least);
    for (size_t i = 0; i < run.size(); ++i) {
      const int32_t magnitude = MagnitudeOf(run[i]);
      if (magnitude < least || (magnitude == least && equals-- <= 0)) continue;
      const KeptElement kept{static_cast<uint16_t>(i), BFloat16(run[i])};
      std::memcpy(out, &kept, sizeof kept);
      out += sizeof kept;
    }
  }
}

void FromTopK(PayloadReader& reader, double fraction, absl::Span<float> values) {
  std::ranges::fill(values, 0.0f);
  RawVector<KeptElement> kept;
  for (size_t first = 0; first < values.size(); first += kTopKRun) {
    const absl::Span<float> run = values.subspan(first, kTopKRun);
    kept.resize(CountKept(run.size(), fraction));
    reader.CopyTo(kept.data(), kept.size() * sizeof(KeptElement));
    for (const auto [position, value] : kept) {
      if (position < run.size()) run[position] = static_cast<float>(value);
    }
  }
}

}  // namespace

absl::StatusOr<Compression> ParseCompression(absl::string_view text) {
  if (text == "none") return Compression();
  if (text == "fp16") return Compression{v1::COMPRESSION_FP16};
  if (text == "bf16") return Compression{v1::COMPRESSION_BF16};
  if (text == "int8") return Compression{v1::COMPRESSION_INT8};
  Compression top{v1::COMPRESSION_TOPK};
  if (absl::string_view fraction = text; absl::ConsumePrefix(&fraction, "topk:") &&
                                         absl::SimpleAtod(fraction, &top.kept_fraction) &&
                                         top.kept_fraction > 0 && top.kept_fraction <= 1) {
    return top;
  }
  return Invalid(
      "--compression must be none, fp16, bf16, int8, or topk: with a fraction above 0 and at most "
      "1, as in topk:0.01; not '",
      Printable(text), "'");
}

bool CarriesErrors(const v1::PserverProgram& program) {
  const v1::Compression kind = program.compression();
  return kind == v1::COMPRESSION_INT8 || kind == v1::COMPRESSION_TOPK ||
         (program.geo() && kind != v1::COMPRESSION_NONE);
}

BlockCodec::BlockCodec(const v1::PserverProgram& program, const v1::Block& block)
    : kind_(program.tensors(block.tensor()).rule() != v1::TensorSpec::RULE_ASSIGN
                ? program.compression()
                : v1::COMPRESSION_NONE),
      carries_errors_(!is_exact() && CarriesErrors(program)),
      kept_fraction_(program.kept_fraction()),
      size_(block.size()) {}

BlockCodec BlockCodec::ForWeights(const v1::PserverProgram& program, const v1::Block& block) {
  BlockCodec codec(program, block);
  if (std::exchange(codec.carries_errors_, false)) codec.kind_ = v1::COMPRESSION_NONE;
  return codec;
}

size_t BlockCodec::bytes() const {
  switch (kind_) {
    case v1::COMPRESSION_FP16:
      return sizeof(float) + size_ * sizeof(Float16);
    case v1::COMPRESSION_BF16:
      return size_ * sizeof(BFloat16);
    case v1::COMPRESSION_INT8:
      return size_ + (size_ + kInt8Run - 1) / kInt8Run * sizeof(float);
    case v1::COMPRESSION_TOPK:
      return sizeof(KeptElement) * (size_ / kTopKRun * CountKept(kTopKRun, kept_fraction_) +
                                    CountKept(size_ % kTopKRun, kept_fraction_));
    default:
      return size_ * sizeof(float);
  }
}

Payload::Chunk BlockCodec::Encode(const float* values, std::shared_ptr<const void> owner) const {
  const absl::Span<const float> all(values, size_);
  if (is_exact()) return {AsBytes(all), std::move(owner)};
  const size_t words = (bytes() + 1) / sizeof(uint16_t);
  const std::shared_ptr<uint16_t[]> out(new uint16_t[words]);
  char* const start = reinterpret_cast<char*>(out.get());
  if (kind_ == v1::COMPRESSION_INT8) {
    ToInt8(all, start);
  } else if (kind_ == v1::COMPRESSION_TOPK) {
    ToTopK(all, kept_fraction_, start);
  } else if (kind_ == v1::COMPRESSION_BF16) {
    Narrow<BFloat16>(all, 1, out.get());
  } else {
    const float scale = ScaleOf(all);
    std::memcpy(start, &scale, sizeof scale);
    Narrow<Float16>(all, 1 / scale, out.get() + (words - size_));
  }
  return {{start, bytes()}, out};
}

void BlockCodec::Decode(PayloadReader& reader, float* values) const {
  const absl::Span<float> all(values, size_);
  if (is_exact()) return reader.CopyTo(values, bytes());
  if (kind_ == v1::COMPRESSION_INT8) return FromInt8(reader, all);
  if (kind_ == v1::COMPRESSION_TOPK) return FromTopK(reader, kept_fraction_, all);
  if (kind_ == v1::COMPRESSION_BF16) return Widen<BFloat16>(reader, 1, all);
  float scale = 0;
  reader.CopyTo(&scale, sizeof scale);
  Widen<Float16>(reader, scale, all);
}

void BlockCodec::Decode(const Payload::Chunk& encoded, float* values) const {
  Payload payload;
  payload.Append(encoded);
  PayloadReader reader(payload);
  Decode(reader, values);
}

uint32_t TurnWith(uint32_t turn, const v1::PserverProgram& program, const v1::Block& block) {
  if (block.tensor() >= static_cast<size_t>(program.turns_size())) return turn;
  const uint32_t own = kFirstTurn + program.turns(block.tensor());
  return turn == 0 ? own : std::min(turn, own);
}

}  // namespace gradwire
