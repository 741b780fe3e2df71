// The IDX format of MNIST: two zero bytes, a type, a rank, 32-bit sizes, then the elements, all
// big-endian.

#pragma once

#include <string>

#include "common/tensor/host_memory.h"
#include "common/tensor/shape.h"

namespace gradwire {

class IdxArray {
 public:
  // Reads the whole file, gzipped or not, whatever its name says. An error names the file.
  static absl::StatusOr<IdxArray> Read(const std::string& path);

  const Shape& shape() const { return shape_; }
  double At(size_t index) const;
  // Unsigned bytes are pixels, and are divided by 255. Other types are taken as they are.
  void ToFloats(size_t first, absl::Span<float> values) const;
  // Of the type, shape and elements.
  uint64_t Hash(uint64_t seed) const;

 private:
  class File;
  absl::Status ReadHeader(File& file);
  absl::Status ReadElements(File& file);
  uint8_t* bytes() const { return reinterpret_cast<uint8_t*>(memory_.get()); }

  uint8_t type_ = 0;
  Shape shape_;
  Floats memory_;
  size_t byte_count_ = 0;
};

}  // namespace gradwire
