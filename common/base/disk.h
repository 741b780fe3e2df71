#pragma once

#include <functional>
#include <vector>

#include "common/base/file.h"

namespace gradwire {

// The file system as checkpoints use it, so that a test can lose what has not been synced.
// Thread-safe. Every error names its path.
class Disk {
 public:
  class File {
   public:
    virtual ~File() = default;
    // The bytes may stay in the process until Sync, so small pieces are cheap.
    virtual absl::Status Append(absl::string_view bytes) = 0;
    virtual absl::Status Sync() = 0;
  };

  // A file that can still be read after it has been removed.
  struct Reader {
    uint64_t size = 0;
    // The bytes lie within `size`. They leave the process's memory with their owner.
    std::function<absl::StatusOr<MappedFile>(uint64_t offset, size_t bytes)> read;
  };

  virtual ~Disk() = default;

  // As CreateFile.
  virtual absl::StatusOr<std::unique_ptr<File>> Create(const std::string& path) = 0;
  virtual absl::StatusOr<MappedFile> Read(const std::string& path) = 0;
  virtual absl::StatusOr<Reader> Open(const std::string& path);
  // An error if the file system cannot tell at the moment.
  virtual absl::StatusOr<bool> Exists(const std::string& path) = 0;
  // Empty if there is no such folder.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& folder) = 0;
  virtual absl::Status Rename(const std::string& from, const std::string& to) = 0;
  // Gives a finished file a second name, or where there are no hard links, a durable copy. A file
  // that has that name already stays. False if it has had to copy, and NOT_FOUND if `from` or the
  // folder of `to` is missing.
  virtual absl::StatusOr<bool> Link(const std::string& from, const std::string& to) = 0;
  // A file or a whole folder, as far as it can.
  virtual void Remove(const std::string& path) = 0;
  // Makes the folder's entries durable, where the file system can.
  virtual void SyncFolder(const std::string& folder) = 0;
};

// It maps the files that it reads, so one that shrinks meanwhile ends the process.
Disk& RealDisk();
// It copies what it reads, past the page cache, and such a file is then only DATA_LOSS.
Disk& CopyingDisk();

}  // namespace gradwire
