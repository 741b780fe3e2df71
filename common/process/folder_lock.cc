// Each owner has a byte of the file, which its processes lock for reading. An owner has the folder
// once it has locked its own byte and has then found no other locked.

#include "common/process/folder_lock.h"

#include <fcntl.h>

#include <algorithm>
#include <optional>
#include <thread>

#include "common/base/clock.h"
#include "common/base/machine.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

constexpr double kPatienceSeconds = 3;
constexpr off_t kReleaseByte = 0, kFirstOwnerByte = 2;
// Older NFS has offsets of 31 bits.
constexpr off_t kOwners = 1 << 30;

void SetLock(int fd, short type, off_t byte) {
  struct flock lock {
    .l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1
  };
  fcntl(fd, F_SETLK, &lock);
}

// A byte from `begin` to before `end` that another process has locked, if there is one.
std::optional<off_t> LockedByte(int fd, off_t begin, off_t end) {
  struct flock lock {
    .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = begin, .l_len = end - begin
  };
  if (fcntl(fd, F_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) return std::nullopt;
  return std::max(begin, lock.l_start);
}

}  // namespace

absl::StatusOr<FolderLock> FolderLock::Open(const std::string& folder, const std::string& name) {
  const std::string path = absl::StrCat(folder, "/", name);
  GW_RETURN_IF_ERROR(MakeFolderOf(path));
  // A lock for reading needs no right to write, so a colleague's file serves too.
  Descriptor file(open(path.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file.valid()) return SystemError("cannot write " + path);
  return FolderLock(folder, std::move(file));
}

absl::Status FolderLock::Claim(uint64_t owner) const {
  const int fd = file_.get();
  const off_t own = kFirstOwnerByte + owner % kOwners;
  const double start = MonotonicSeconds();
  double deadline = start + kPatienceSeconds;
  for (bool said = false;;) {
    SetLock(fd, F_RDLCK, own);
    if (!LockedByte(fd, kFirstOwnerByte - 1, own) &&
        !LockedByte(fd, own + 1, kFirstOwnerByte + kOwners + 1)) {
      return absl::OkStatus();
    }
    SetLock(fd, F_UNLCK, own);
    const double now = MonotonicSeconds();
    if (LockedByte(fd, kReleaseByte, kReleaseByte + 1)) {
      deadline = now + kPatienceSeconds;
      if (now - start > 1 && !std::exchange(said, true))
        Log(absl::StrCat("waiting for the job that has ", folder_, " to stop"));
    }
    if (now > deadline) {
      return Refused(folder_, " is in use by another job; stop that one, or give this one a ",
                     "folder of its own");
    }
    // Of two that come at once and see each other, one is then first.
    std::this_thread::sleep_for(std::chrono::milliseconds(10 + RandomId() % 40));
  }
}

void FolderLock::Share(uint64_t owner) const {
  const std::optional<off_t> held =
      LockedByte(file_.get(), kFirstOwnerByte, kFirstOwnerByte + kOwners);
  SetLock(file_.get(), F_RDLCK, held.value_or(kFirstOwnerByte + owner % kOwners));
}

void FolderLock::AnnounceRelease() const { SetLock(file_.get(), F_RDLCK, kReleaseByte); }

}  // namespace gradwire
