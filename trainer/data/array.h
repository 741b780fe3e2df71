#pragma once

#include <string>

#include "absl/types/span.h"
#include "common/tensor/host_memory.h"
#include "common/tensor/shape.h"
#include "trainer/data/byte_reader.h"

namespace gradwire {

// Numbers in memory, row-major, in the type that their file has. A copy shares them.
struct Array {
  // As NumPy writes it: 'f', 'i' or 'u', and the bytes of an element.
  struct Type {
    char kind = 'f';
    size_t width = 4;

    bool Valid() const;
  };

  // Zeros. The type and the shape are valid.
  static absl::StatusOr<Array> Allocate(Type type, Shape shape);
  // All that is left in `reader`. A shape that it cannot fill is refused before any is read, and
  // one with no rows is OUT_OF_RANGE.
  static absl::StatusOr<Array> Read(ByteReader& reader, Type type, Shape shape, bool big_endian);

  int64_t rows() const { return shape[0]; }
  int64_t row_size() const { return ElementCount(shape) / shape[0]; }
  uint8_t* bytes() const { return reinterpret_cast<uint8_t*>(memory.get()); }

  double At(size_t index) const;
  void ToFloats(size_t first, absl::Span<float> values) const;
  // Floats must be whole numbers.
  void ToIds(size_t first, absl::Span<int64_t> ids) const;
  uint64_t Hash(uint64_t seed) const;

  Type type;
  Shape shape;
  Floats memory;
  // ToFloats divides by 255.
  bool pixels = false;
  // What a model's input can be matched with, and how errors name it.
  std::string name;
  std::string origin;
};

}  // namespace gradwire
