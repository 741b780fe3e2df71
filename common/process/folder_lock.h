#pragma once

#include <string>

#include "common/base/file.h"

namespace gradwire {

// Gives a folder one owner at a time. An owner is a job, whose processes all claim the folder with
// the same number. The claims are POSIX locks on an empty file in the folder, so they end with
// their process, however that ends, and a forked child has no part in them. A process must have
// only one FolderLock for a file. On a file system that has no locks, every claim succeeds.
class FolderLock {
 public:
  // Makes the file `name`, and the folder if need be.
  static absl::StatusOr<FolderLock> Open(const std::string& folder, const std::string& name);

  // Refuses if another owner has the folder. It gives one that has just been killed a few seconds
  // to go, and waits for as long as one has announced its release.
  absl::Status Claim(uint64_t owner) const;

  // Claims the folder for the owner that has it, or for `owner` if none does.
  void Share(uint64_t owner) const;
  // Says that the owner is stopping, so that the next one waits for it.
  void AnnounceRelease() const;

 private:
  FolderLock(std::string folder, Descriptor file)
      : folder_(std::move(folder)), file_(std::move(file)) {}

  std::string folder_;
  Descriptor file_;
};

}  // namespace gradwire
