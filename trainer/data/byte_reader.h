#pragma once

#include <memory>
#include <string>

#include "common/base/status.h"

namespace gradwire {

// Bytes in order. Its errors do not name the file.
class ByteReader {
 public:
  virtual ~ByteReader() = default;

  // Returns how many it read, which is less than `size` only at the end.
  virtual absl::StatusOr<size_t> Read(void* destination, size_t size) = 0;
  // The most that it can yield in all.
  virtual uint64_t Capacity() = 0;
};

// Deflate packs at most this many bytes into one.
inline constexpr uint64_t kMaxDeflateRatio = 1032;

// A regular file or kStandardInput, gzipped or not, whatever its name says. A Parquet file gives
// its rows as CSV. This error names the file.
absl::StatusOr<std::unique_ptr<ByteReader>> OpenBytes(const std::string& path);

}  // namespace gradwire
