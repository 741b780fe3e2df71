#pragma once

#include <memory>
#include <string>

#include "common/base/direct_io.h"
#include "common/base/file.h"

namespace gradwire {

// A file with no name, which goes with its process however that ends. It bypasses the page cache
// where the file system allows that. Thread-safe. Every error is RESOURCE_EXHAUSTED, and names
// --table_dir.
class ScratchFile {
 public:
  // All three are multiples of direct_io::kAlignment.
  struct Extent {
    uint64_t offset = 0;
    char* data = nullptr;
    size_t size = 0;
  };

  // Makes the folder too, if need be.
  static absl::StatusOr<std::shared_ptr<const ScratchFile>> Create(const std::string& folder);

  // These two give the disk many extents at once, and wait for all.
  absl::Status Read(absl::Span<const Extent> extents) const;
  absl::Status Write(absl::Span<const Extent> extents) const;

  absl::Status Error(absl::string_view cause) const;

 private:
  explicit ScratchFile(std::string folder) : folder_(std::move(folder)) {}
  absl::Status Transfer(absl::Span<const Extent> extents, bool writes) const;

  const std::string folder_;
  Descriptor file_;
};

}  // namespace gradwire
