// Memory that another process on the host can map and read, so that a tensor need not be copied to
// it. All of this is thread-safe.

#pragma once

#include <optional>

#include "absl/types/span.h"
#include "common/base/file.h"
#include "common/tensor/host_memory.h"

namespace gradwire {

// A file that lies in memory, has no name and can never change its size, with this process's
// mapping of it. It begins as zeros, and its pages are committed when they are first touched.
class MemoryFile {
 public:
  enum class Peers { kMayWrite, kOnlyRead };

  // These return null if the system refuses.
  static std::shared_ptr<MemoryFile> Create(size_t bytes, Peers peers);
  // Maps a file that a peer has created. It also refuses one whose size is not sealed, since a file
  // that shrank would crash its reader.
  static std::shared_ptr<MemoryFile> Map(const Descriptor& file, Peers peers);

  MemoryFile(const MemoryFile&) = delete;
  ~MemoryFile();

  absl::Span<char> bytes() const { return bytes_; }
  // Only the process that has created the file keeps a descriptor.
  const Descriptor& descriptor() const { return file_; }
  void CloseDescriptor() { file_ = {}; }
  // Returns a number that no other file of this process has had.
  uint64_t id() const { return id_; }

 private:
  explicit MemoryFile(absl::Span<char> bytes);

  const absl::Span<char> bytes_;
  const uint64_t id_;
  Descriptor file_;
};

// Returns `count` zeros in a MemoryFile that peers can only read, or in private memory if the
// system refuses such a file. Freeing them changes nothing for a peer that still reads them.
absl::StatusOr<Floats> AllocateShareable(size_t count);

// Returns the file from AllocateShareable that holds all of these bytes, or null.
std::shared_ptr<const MemoryFile> FindShareable(absl::string_view bytes);

// Commits the huge pages that begin within these values of AllocateShareable, which must be unused.
// Few systems give shared memory huge pages when it is touched, but from Linux 6.1 on it can ask.
void CommitHugePages(absl::Span<float> values);

// Returns how much of this process is in memory now. Of shared memory it counts only what has come
// from its own AllocateShareable, so that what it reads of its peers' is not counted twice.
uint64_t OwnResidentBytes();

}  // namespace gradwire
