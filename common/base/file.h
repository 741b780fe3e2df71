#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/types/span.h"
#include "common/base/status.h"

namespace gradwire {

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  // Returns the number, which the caller then has to close.
  int Release() { return std::exchange(fd_, -1); }
  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Every error below names the file.

absl::StatusOr<std::string> ReadFile(const std::string& path, size_t max_bytes = SIZE_MAX);

// A file's bytes, of which only the pages in use take memory. They change if the file is changed in
// place, so call CheckMappedFiles before you keep a result that came from them.
struct MappedFile {
  absl::string_view bytes;
  std::shared_ptr<const void> owner;
};
absl::StatusOr<MappedFile> MapFile(const std::string& path);
// Fails if any file that is mapped has been written to since it was mapped.
absl::Status CheckMappedFiles();
// The path of the file that is mapped at `address`, or null.
const char* MappedPathAt(const void* address);

// Makes the folder that `path` lies in, and those above it.
absl::Status MakeFolderOf(const std::string& path);

// Whether `path` can only be written to, and not replaced or cut: a device, a pipe, or the name of
// an open descriptor, such as /dev/stdout.
bool IsStream(const std::string& path);

// Creates `path` for writing, with its folder if need be. It is emptied, unless it is to be
// appended to or is a stream.
absl::StatusOr<Descriptor> CreateFile(const std::string& path, bool append = false);

absl::Status WriteAll(int fd, absl::string_view bytes, absl::string_view path);

// Replaces `path` with the joined pieces, durably, and keeps its permissions. After a failure or a
// crash it holds what it held before. A symbolic link is followed, and a stream is simply written
// to. Where nothing can be renamed to `path`, a finished draft is copied over it. A finished draft
// that cannot be put in place is kept, and the error names it.
absl::Status WriteFileAtomically(const std::string& path,
                                 absl::Span<const absl::string_view> pieces);

// The same with what `produce` writes, unless it fails.
using WriteBytes = std::function<absl::Status(absl::string_view)>;
absl::Status StreamFileAtomically(const std::string& path,
                                  const std::function<absl::Status(const WriteBytes&)>& produce);

// Whether WriteFileAtomically(path) could work, so that a job can fail before it trains.
absl::Status CheckWritable(const std::string& path);
// The same for a file of this size. The room stays taken for as long as the result lives, so that
// several files can be tried together.
absl::StatusOr<Descriptor> ReserveRoom(const std::string& path, uint64_t bytes);

}  // namespace gradwire
