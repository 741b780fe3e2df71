#include "common/plan/codec.h"

#include <algorithm>
#include <cstring>

#include "common/base/fingerprint.h"
#include "common/base/flags.h"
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

}  // namespace

absl::StatusOr<v1::Compression> ParseCompression(const std::string& text) {
  GW_RETURN_IF_ERROR(CheckChoice("compression", text, {"none", "fp16", "bf16"}));
  return text == "fp16"   ? v1::COMPRESSION_FP16
         : text == "bf16" ? v1::COMPRESSION_BF16
                          : v1::COMPRESSION_NONE;
}

BlockCodec::BlockCodec(const v1::PserverProgram& program, const v1::Block& block)
    : compression_(program.tensors(block.tensor()).rule() != v1::TensorSpec::RULE_ASSIGN
                       ? program.compression()
                       : v1::COMPRESSION_NONE),
      size_(block.size()) {}

size_t BlockCodec::bytes() const {
  if (is_exact()) return size_ * sizeof(float);
  return size_ * sizeof(uint16_t) + (compression_ == v1::COMPRESSION_FP16 ? sizeof(float) : 0);
}

Payload::Chunk BlockCodec::Encode(const float* values, std::shared_ptr<const void> owner) const {
  const absl::Span<const float> all(values, size_);
  if (is_exact()) return {AsBytes(all), std::move(owner)};
  const size_t words = bytes() / sizeof(uint16_t);
  const std::shared_ptr<uint16_t[]> out(new uint16_t[words]);
  if (compression_ == v1::COMPRESSION_BF16) {
    Narrow<BFloat16>(all, 1, out.get());
  } else {
    const float scale = ScaleOf(all);
    std::memcpy(out.get(), &scale, sizeof scale);
    Narrow<Float16>(all, 1 / scale, out.get() + (words - size_));
  }
  return {AsBytes(absl::MakeSpan(out.get(), words)), out};
}

void BlockCodec::Decode(PayloadReader& reader, float* values) const {
  if (is_exact()) return reader.CopyTo(values, bytes());
  if (compression_ == v1::COMPRESSION_BF16) return Widen<BFloat16>(reader, 1, {values, size_});
  float scale = 0;
  reader.CopyTo(&scale, sizeof scale);
  Widen<Float16>(reader, scale, {values, size_});
}

uint32_t TurnWith(uint32_t turn, const v1::PserverProgram& program, const v1::Block& block) {
  if (block.tensor() >= static_cast<size_t>(program.turns_size())) return turn;
  const uint32_t own = kFirstTurn + program.turns(block.tensor());
  return turn == 0 ? own : std::min(turn, own);
}

}  // namespace gradwire
