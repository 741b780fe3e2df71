#include "common/base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

namespace gradwire {
namespace {

namespace fs = std::filesystem;

absl::Status MakeFolderOf(const std::string& path) {
  const fs::path folder = fs::path(path).parent_path();
  std::error_code error;
  if (!folder.empty()) fs::create_directories(folder, error);
  return error ? Invalid("cannot write ", path, ": ", error.message()) : absl::OkStatus();
}

bool IsDeviceOrPipe(const std::string& path) {
  std::error_code ignored;
  return fs::is_other(path, ignored);
}

struct Draft {
  Descriptor file;
  std::string path;
  fs::path target;
};

absl::StatusOr<Draft> CreateDraft(const std::string& path) {
  GW_RETURN_IF_ERROR(MakeFolderOf(path));
  std::error_code error;
  Draft draft{.target = fs::weakly_canonical(fs::path(".") / path, error)};
  if (error) return Invalid("cannot write ", path, ": ", error.message());
  if (fs::is_directory(draft.target, error)) {
    return Invalid("cannot write ", path, ": it is a folder");
  }
  draft.path = absl::StrCat(draft.target.string(), ".", getpid(), ".part");
  draft.file = Descriptor(open(draft.path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!draft.file.valid()) return SystemError("cannot write " + path);
  return draft;
}

}  // namespace

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

absl::StatusOr<std::string> ReadFile(const std::string& path, size_t max_bytes) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return SystemError("cannot read " + path);
  std::string bytes;
  std::error_code no_size;
  if (const size_t size = fs::file_size(path, no_size); !no_size && size <= max_bytes) {
    bytes.reserve(size);
  }
  char buffer[1 << 16];
  while (const ssize_t count = read(file.get(), buffer, sizeof buffer)) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return SystemError("cannot read " + path);
    bytes.append(buffer, count);
    if (bytes.size() > max_bytes) return Exhausted(path, " is larger than ", max_bytes, " bytes");
  }
  return bytes;
}

absl::StatusOr<MappedFile> MapFile(const std::string& path) {
  if (std::error_code ignored; !fs::is_regular_file(path, ignored) || fs::is_empty(path, ignored)) {
    GW_ASSIGN_OR_RETURN(std::string bytes, ReadFile(path));
    const auto owner = std::make_shared<const std::string>(std::move(bytes));
    return MappedFile{*owner, owner};
  }
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat about {};
  if (!file.valid() || fstat(file.get(), &about) != 0) return SystemError("cannot read " + path);
  const size_t size = about.st_size;
  void* memory = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (memory == MAP_FAILED) return SystemError("cannot read " + path);
  return MappedFile{{static_cast<const char*>(memory), size},
                    {memory, [size](void* mapped) { munmap(mapped, size); }}};
}

absl::StatusOr<Descriptor> CreateFile(const std::string& path, bool append) {
  GW_RETURN_IF_ERROR(MakeFolderOf(path));
  Descriptor file(
      open(path.c_str(), O_WRONLY | O_CREAT | (append ? O_APPEND : O_TRUNC) | O_CLOEXEC, 0666));
  if (!file.valid()) return SystemError("cannot write " + path);
  return file;
}

absl::Status WriteAll(int fd, absl::string_view bytes, absl::string_view path) {
  while (!bytes.empty()) {
    const ssize_t count = write(fd, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return SystemError(absl::StrCat("cannot write ", path));
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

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
  if (IsDeviceOrPipe(path)) {
    GW_ASSIGN_OR_RETURN(const Descriptor file, CreateFile(path));
    return produce_into(file);
  }
  GW_ASSIGN_OR_RETURN(const Draft draft, CreateDraft(path));
  absl::Status status = produce_into(draft.file);
  if (status.ok() &&
      (fsync(draft.file.get()) || rename(draft.path.c_str(), draft.target.c_str()))) {
    status = SystemError("cannot write " + path);
  }
  if (!status.ok()) {
    unlink(draft.path.c_str());
    return status;
  }
  // Some file systems cannot sync a folder, and the file is in place either way.
  const Descriptor folder(open(draft.target.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  if (folder.valid()) fsync(folder.get());
  return status;
}

absl::Status CheckWritable(const std::string& path) {
  if (IsDeviceOrPipe(path)) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const Draft draft, CreateDraft(path));
  unlink(draft.path.c_str());
  return absl::OkStatus();
}

}  // namespace gradwire
