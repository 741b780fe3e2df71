// The functions of file.h that replace a file as a whole. They write a draft, NAME.PID.part, beside
// the file, and then rename it.

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/file.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

constexpr char kDraftSuffix[] = ".part";

struct Draft {
  // Locked, which tells other writers that the draft is not abandoned.
  Descriptor file;
  std::string path;
  fs::path target;
};

// A list that the folder has passed on to the new file goes, since it may let more users in.
void CopyAccessList(const fs::path& from, int to) {
  constexpr char kName[] = "system.posix_acl_access";
  fremovexattr(to, kName);
  std::string list(XATTR_SIZE_MAX, 0);
  if (const ssize_t size = getxattr(from.c_str(), kName, list.data(), list.size()); size > 0)
    fsetxattr(to, kName, list.data(), size, 0);
}

// A file that is there passes its owner and its permissions on to the draft.
absl::StatusOr<Draft> CreateDraft(const std::string& path) {
  GW_RETURN_IF_ERROR(MakeFolderOf(path));
  std::error_code error;
  Draft draft{.target = fs::weakly_canonical(fs::path(".") / path, error)};
  if (error) return Invalid("cannot write ", path, ": ", error.message());
  struct stat old {};
  const bool replaces = stat(draft.target.c_str(), &old) == 0;
  if (S_ISDIR(old.st_mode)) return Invalid("cannot write ", path, ": it is a folder");
  if (replaces ? access(draft.target.c_str(), W_OK) != 0 : errno != ENOENT)
    return SystemError("cannot write " + path);

  // In a container each run may have the same process id, and an earlier one's draft must stay.
  for (int64_t number = getpid(); !draft.file.valid(); ++number) {
    draft.path = absl::StrCat(draft.target.string(), ".", number, kDraftSuffix);
    draft.file = Descriptor(
        open(draft.path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, replaces ? 0600 : 0666));
    if (!draft.file.valid() && errno != EEXIST) return SystemError("cannot write " + path);
  }
  const int fd = draft.file.get();
  flock(fd, LOCK_EX | LOCK_NB);
  if (replaces) {
    const bool same_group =
        fchown(fd, old.st_uid, old.st_gid) == 0 || fchown(fd, geteuid(), old.st_gid) == 0;
    CopyAccessList(draft.target, fd);
    fchmod(fd, old.st_mode & (same_group ? 0777 : 0707));
  }
  return draft;
}

// Drafts of `target` that killed processes have left.
void RemoveAbandonedDrafts(const fs::path& target) {
  const std::string prefix = target.filename().string() + ".";
  std::error_code error;
  for (fs::directory_iterator entry(target.parent_path(), error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    absl::string_view middle = name;
    if (uint32_t number = 0; !absl::ConsumePrefix(&middle, prefix) ||
                             !absl::ConsumeSuffix(&middle, kDraftSuffix) ||
                             !absl::SimpleAtoi(middle, &number)) {
      continue;
    }
    const Descriptor file(open(entry->path().c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC));
    if (file.valid() && flock(file.get(), LOCK_EX | LOCK_NB) == 0) unlink(entry->path().c_str());
  }
}

// For a target that cannot be renamed over: one that is mounted, or lies in an object store.
absl::Status CopyInPlace(const Draft& draft) {
  GW_ASSIGN_OR_RETURN(const MappedFile whole, MapFile(draft.path));
  GW_ASSIGN_OR_RETURN(const Descriptor file, CreateFile(draft.target));
  GW_RETURN_IF_ERROR(WriteAll(file.get(), whole.bytes, draft.target.string()));
  if (fsync(file.get()) != 0) return SystemError("cannot write " + draft.target.string());
  unlink(draft.path.c_str());
  return absl::OkStatus();
}

// Returns the draft's new name, under which no later writer takes it for abandoned.
std::string Keep(const Draft& draft) {
  const std::string kept = fs::path(draft.path).replace_extension(".kept");
  const bool is_free = access(kept.c_str(), F_OK) != 0;
  return is_free && rename(draft.path.c_str(), kept.c_str()) == 0 ? kept : draft.path;
}

// Gives a finished draft the target's name. After an error the draft is still there.
absl::Status Install(const Draft& draft) {
  if (rename(draft.path.c_str(), draft.target.c_str()) != 0) {
    const bool never_possible = errno == EBUSY || errno == ENOSYS || errno == EOPNOTSUPP ||
                                errno == EXDEV || errno == EPERM;
    const absl::Status status =
        never_possible ? CopyInPlace(draft) : SystemError("cannot write " + draft.target.string());
    if (!status.ok()) return Refused(status.message(), "; the whole file is kept as ", Keep(draft));
  }
  // Some file systems cannot sync a folder, and the file is in place either way.
  const Descriptor folder(open(draft.target.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  if (folder.valid()) fsync(folder.get());
  RemoveAbandonedDrafts(draft.target);
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteFileAtomically(const std::string& path,
                                 absl::Span<const absl::string_view> pieces) {
  return StreamFileAtomically(path, [pieces](const WriteBytes& write) {
    for (const absl::string_view piece : pieces) GW_RETURN_IF_ERROR(write(piece));
    return absl::OkStatus();
  });
}

absl::Status StreamFileAtomically(const std::string& path,
                                  const std::function<absl::Status(const WriteBytes&)>& produce) {
  const auto produce_into = [&](const Descriptor& file) {
    return produce([&](absl::string_view bytes) { return WriteAll(file.get(), bytes, path); });
  };
  if (IsStream(path)) {
    GW_ASSIGN_OR_RETURN(const Descriptor file, CreateFile(path));
    return produce_into(file);
  }
  GW_ASSIGN_OR_RETURN(const Draft draft, CreateDraft(path));
  absl::Status status = produce_into(draft.file);
  if (status.ok() && fsync(draft.file.get()) != 0) status = SystemError("cannot write " + path);
  if (status.ok()) return Install(draft);
  unlink(draft.path.c_str());
  return status;
}

absl::Status CheckWritable(const std::string& path) { return ReserveRoom(path, 0).status(); }

absl::StatusOr<Descriptor> ReserveRoom(const std::string& path, uint64_t bytes) {
  if (IsStream(path)) return Descriptor();
  GW_ASSIGN_OR_RETURN(Draft draft, CreateDraft(path));
  unlink(draft.path.c_str());
  // Any other error only says that the file system cannot set room aside.
  if (bytes > 0 && fallocate(draft.file.get(), 0, 0, bytes) != 0 &&
      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    return SystemError(absl::StrCat("cannot write ", FormatBytes(bytes), " to ", path));
  }
  return std::move(draft.file);
}

}  // namespace gradwire
