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

template <typename Sum>
void Divide(absl::Span<Sum> sums, size_t divisor) {
  // The reciprocal of a power of two is exact, so the quicker product has the quotient's bits.
  if (std::is_floating_point_v<Sum> && std::has_single_bit(divisor)) {
    const Sum reciprocal = 1 / static_cast<Sum>(divisor);
    for (Sum& sum : sums) sum *= reciprocal;
  } else {
    for (Sum& sum : sums) sum /= static_cast<Sum>(divisor);
  }
}

// Works in tiles that stay in the cache. A tile is copied only if it is not aligned or
// lies in several pieces.
template <typename Stored, typename Sum, typename Fold>
void CombineAs(absl::Span<const Payload> parts, const Scattered& out, Fold fold,
               bool divide = false) {
  constexpr size_t kTile = (32 << 10) / std::max(sizeof(Sum), sizeof(Stored));
  absl::InlinedVector<PayloadReader, 4> readers(parts.begin(), parts.end());
  Stored spare[2][kTile];
  Sum sums[kTile];
  size_t written = 0;
  while (const size_t count = std::min(kTile, readers[0].remaining() / sizeof(Stored))) {
    const size_t bytes = count * sizeof(Stored);
    const auto next_of = [&](size_t part) {
      return static_cast<const Stored*>(
          readers[part].View(bytes, alignof(Stored), spare[part > 0]));
    };
    void* const run = out.RunAt(written, bytes);
    const bool is_usable =
        run != nullptr && reinterpret_cast<uintptr_t>(run) % alignof(Stored) == 0;
    Stored* const result = is_usable ? static_cast<Stored*>(run) : spare[0];

    // NOLINTBEGIN(bugprone-signed-char-misuse): int8 is a number.
    const Stored* const first = next_of(0);
    if (parts.size() == 2 && !divide) {
      const Stored* const second = next_of(1);
      for (size_t i = 0; i < count; ++i)
        result[i] = static_cast<Stored>(
            static_cast<Sum>(fold(static_cast<Sum>(first[i]), static_cast<Sum>(second[i]))));
    } else {
      for (size_t i = 0; i < count; ++i) sums[i] = static_cast<Sum>(first[i]);
      for (size_t part = 1; part < parts.size(); ++part) {
        const Stored* const next = next_of(part);
        for (size_t i = 0; i < count; ++i) sums[i] = fold(sums[i], static_cast<Sum>(next[i]));
      }
      if (divide) Divide(absl::MakeSpan(sums, count), parts.size());
      for (size_t i = 0; i < count; ++i) result[i] = static_cast<Stored>(sums[i]);
    }
    // NOLINTEND(bugprone-signed-char-misuse)
    out.Write(written, {reinterpret_cast<const char*>(result), bytes});
    written += bytes;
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
