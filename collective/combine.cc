#include "collective/combine.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <type_traits>

#include "common/tensor/half.h"

namespace gradwire::collective {
namespace {

// Any byte but 0 is true.
struct Bool {
  Bool() = default;
  explicit Bool(uint8_t value) : byte(value) {}
  explicit operator uint8_t() const { return byte != 0; }

  uint8_t byte;
};

// Works in tiles that stay in the first-level cache, since a part may lie in unaligned pieces.
template <typename Stored, typename Sum, typename Fold>
void CombineAs(absl::Span<const Payload> parts, const Scattered& out, Fold fold,
               bool divide = false) {
  constexpr size_t kTile = 2048;
  std::vector<PayloadReader> readers(parts.begin(), parts.end());
  Stored tile[kTile];
  Sum sums[kTile];
  size_t written = 0;
  while (const size_t count = std::min(kTile, readers[0].remaining() / sizeof(Stored))) {
    readers[0].CopyTo(tile, count * sizeof(Stored));
    for (size_t i = 0; i < count; ++i)
      sums[i] = static_cast<Sum>(tile[i]);  // NOLINT: int8 is a number.
    for (size_t part = 1; part < parts.size(); ++part) {
      readers[part].CopyTo(tile, count * sizeof(Stored));
      for (size_t i = 0; i < count; ++i) sums[i] = fold(sums[i], static_cast<Sum>(tile[i]));
    }
    // The reciprocal of a power of two is exact, so the quicker product has the quotient's bits.
    if (divide && std::is_floating_point_v<Sum> && std::has_single_bit(parts.size())) {
      const Sum reciprocal = 1 / static_cast<Sum>(parts.size());
      for (size_t i = 0; i < count; ++i) sums[i] *= reciprocal;
    } else if (divide) {
      for (size_t i = 0; i < count; ++i) sums[i] /= static_cast<Sum>(parts.size());
    }
    for (size_t i = 0; i < count; ++i) tile[i] = static_cast<Stored>(sums[i]);
    out.Write(written, {reinterpret_cast<const char*>(tile), count * sizeof(Stored)});
    written += count * sizeof(Stored);
  }
}

constexpr auto kMax = [](auto a, auto b) { return a >= b || std::isnan(a) ? a : b; };
constexpr auto kMin = [](auto a, auto b) { return a <= b || std::isnan(a) ? a : b; };

template <typename Stored, typename Sum>
void CombineFloats(ReduceOp op, absl::Span<const Payload> parts, const Scattered& out) {
  if (op == ReduceOp::kMax) return CombineAs<Stored, Sum>(parts, out, kMax);
  if (op == ReduceOp::kMin) return CombineAs<Stored, Sum>(parts, out, kMin);
  if (op == ReduceOp::kProduct) return CombineAs<Stored, Sum>(parts, out, std::multiplies<>());
  CombineAs<Stored, Sum>(parts, out, std::plus<>(), op == ReduceOp::kMean);
}

template <typename Stored>
void CombineIntegers(ReduceOp op, absl::Span<const Payload> parts, const Scattered& out) {
  // Unsigned arithmetic is defined to wrap.
  using Bits = std::make_unsigned_t<Stored>;
  using Wrapping = std::common_type_t<Bits, uint32_t>;
  using Exact = std::conditional_t<sizeof(Stored) == 8, __int128, int64_t>;
  switch (op) {
    case ReduceOp::kSum:
      return CombineAs<Bits, Wrapping>(parts, out, std::plus<>());
    case ReduceOp::kProduct:
      return CombineAs<Bits, Wrapping>(parts, out, std::multiplies<>());
    case ReduceOp::kMean:
      return CombineAs<Stored, Exact>(parts, out, std::plus<>(), true);
    case ReduceOp::kMax:
      return CombineAs<Stored, Stored>(parts, out, kMax);
    case ReduceOp::kMin:
      return CombineAs<Stored, Stored>(parts, out, kMin);
    case ReduceOp::kBitAnd:
      return CombineAs<uint8_t, uint8_t>(parts, out, std::bit_and<>());
    case ReduceOp::kBitOr:
      return CombineAs<uint8_t, uint8_t>(parts, out, std::bit_or<>());
    case ReduceOp::kBitXor:
      return CombineAs<uint8_t, uint8_t>(parts, out, std::bit_xor<>());
  }
}

void CombineBools(ReduceOp op, absl::Span<const Payload> parts, const Scattered& out) {
  if (op == ReduceOp::kBitXor) return CombineAs<Bool, uint8_t>(parts, out, std::bit_xor<>());
  if (op == ReduceOp::kProduct || op == ReduceOp::kMin || op == ReduceOp::kBitAnd) {
    return CombineAs<Bool, uint8_t>(parts, out, std::bit_and<>());
  }
  CombineAs<Bool, uint8_t>(parts, out, std::bit_or<>());
}

}  // namespace

bool CanCombine(DType type, ReduceOp op) { return op < ReduceOp::kBitAnd || type >= DType::kInt8; }

void Combine(DType type, ReduceOp op, absl::Span<const Payload> parts, const Scattered& out) {
  switch (type) {
    case DType::kFloat32:
      return CombineFloats<float, float>(op, parts, out);
    case DType::kFloat64:
      return CombineFloats<double, double>(op, parts, out);
    case DType::kFloat16:
      return CombineFloats<Float16, float>(op, parts, out);
    case DType::kBFloat16:
      return CombineFloats<BFloat16, float>(op, parts, out);
    case DType::kInt8:
      return CombineIntegers<int8_t>(op, parts, out);
    case DType::kUint8:
      return CombineIntegers<uint8_t>(op, parts, out);
    case DType::kInt16:
      return CombineIntegers<int16_t>(op, parts, out);
    case DType::kInt32:
      return CombineIntegers<int32_t>(op, parts, out);
    case DType::kInt64:
      return CombineIntegers<int64_t>(op, parts, out);
    case DType::kBool:
      return CombineBools(op, parts, out);
  }
}

}  // namespace gradwire::collective
