#include "trainer/data/array.h"

#include <algorithm>
#include <bit>

#include "common/base/fingerprint.h"
#include "common/tensor/half.h"

namespace gradwire {
namespace {

// Calls `visit` with the elements as their own type.
template <typename Visit>
auto WithElements(const Array& array, Visit visit) {
  const auto as = [&](auto zero) {
    return visit(reinterpret_cast<decltype(zero)*>(array.bytes()));
  };
  const bool is_signed = array.type.kind == 'i', is_float = array.type.kind == 'f';
  switch (array.type.width) {
    case 1:
      return is_signed ? as(int8_t{}) : as(uint8_t{});
    case 2:
      return is_float ? as(Float16{}) : is_signed ? as(int16_t{}) : as(uint16_t{});
    case 4:
      return is_float ? as(float{}) : is_signed ? as(int32_t{}) : as(uint32_t{});
    default:
      return is_float ? as(double{}) : is_signed ? as(int64_t{}) : as(uint64_t{});
  }
}

template <typename To, typename From>
To Convert(From value) {
  if constexpr (std::is_same_v<From, Float16>) {
    return static_cast<float>(value);
  } else {
    return value;
  }
}

template <typename To>
void ConvertRun(const Array& array, size_t first, absl::Span<To> values) {
  WithElements(array, [&](const auto* elements) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = Convert<To>(elements[first + i]);
  });
}

}  // namespace

bool Array::Type::Valid() const {
  return std::has_single_bit(width) && width <= 8 &&
         (kind == 'i' || kind == 'u' || (kind == 'f' && width > 1));
}

absl::StatusOr<Array> Array::Allocate(Type type, Shape shape) {
  // With room for the byte that Read asks for beyond the end.
  GW_ASSIGN_OR_RETURN(Floats memory,
                      AllocateHost(ElementCount(shape) * type.width / sizeof(float) + 1));
  return Array{type, std::move(shape), std::move(memory)};
}

absl::StatusOr<Array> Array::Read(ByteReader& reader, Type type, Shape shape, bool big_endian) {
  if (shape.empty() || shape[0] == 0) return absl::OutOfRangeError("it has no rows");
  GW_RETURN_IF_ERROR(ValidateShape(shape));
  const size_t size = ElementCount(shape) * type.width;
  absl::Status truncated = Invalid("it is truncated: its header promises ", size,
                                   " bytes for the shape ", FormatShape(shape));
  if (size > reader.Capacity()) return truncated;
  GW_ASSIGN_OR_RETURN(Array array, Allocate(type, std::move(shape)));
  // Asking for one more byte makes a decompressor check its checksum.
  GW_ASSIGN_OR_RETURN(const size_t count, reader.Read(array.bytes(), size + 1));
  if (count < size) return truncated;
  if (count > size)
    return Invalid("it holds more than its header's shape ", FormatShape(array.shape));
  for (size_t at = 0; big_endian && type.width > 1 && at < size; at += type.width) {
    std::reverse(array.bytes() + at, array.bytes() + at + type.width);
  }
  return array;
}

double Array::At(size_t index) const {
  return WithElements(*this, [=](const auto* all) { return Convert<double>(all[index]); });
}

void Array::ToFloats(size_t first, absl::Span<float> values) const {
  ConvertRun(*this, first, values);
  if (!pixels) return;
  for (float& value : values) value /= 255;
}

void Array::ToIds(size_t first, absl::Span<int64_t> ids) const { ConvertRun(*this, first, ids); }

uint64_t Array::Hash(uint64_t seed) const {
  seed = Fingerprint(AsBytes(absl::MakeSpan(shape)), seed + type.kind);
  return Fingerprint(AsBytes(absl::MakeSpan(bytes(), ElementCount(shape) * type.width)), seed);
}

}  // namespace gradwire
