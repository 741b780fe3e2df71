#include "common/base/file.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

// Opening such a name anew would empty the file that the shell has redirected the descriptor to.
std::optional<int> DescriptorNamed(absl::string_view path) {
  if (path == "/dev/stdout") return STDOUT_FILENO;
  if (path == "/dev/stderr") return STDERR_FILENO;
  const bool numbered =
      absl::ConsumePrefix(&path, "/dev/fd/") || absl::ConsumePrefix(&path, "/proc/self/fd/");
  if (int fd = 0; numbered && absl::SimpleAtoi(path, &fd)) return fd;
  return std::nullopt;
}

int OpenForWriting(const std::string& path, int flags) {
  if (const std::optional<int> fd = DescriptorNamed(path)) return fcntl(*fd, F_DUPFD_CLOEXEC, 0);
  if (std::error_code ignored; fs::is_fifo(path, ignored)) {
    if (const int fd = open(path.c_str(), flags | O_NONBLOCK, 0666); fd >= 0 || errno != ENXIO)
      return fd;
    Log("waiting for a program to read the pipe " + path);
  }
  return open(path.c_str(), flags, 0666);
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
  const auto too_large = [&] { return Exhausted(path, " is larger than ", max_bytes, " bytes"); };
  if (const size_t size = fs::file_size(path, no_size); !no_size) {
    if (size > max_bytes) return too_large();
    bytes.reserve(size);
  }
  char buffer[1 << 16];
  while (const ssize_t count = read(file.get(), buffer, sizeof buffer)) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return SystemError("cannot read " + path);
    if (bytes.size() + count > max_bytes) return too_large();
    bytes.append(buffer, count);
  }
  return bytes;
}

absl::Status MakeFolderOf(const std::string& path) {
  const fs::path folder = fs::path(path).parent_path();
  std::error_code error;
  if (!folder.empty()) fs::create_directories(folder, error);
  return error ? Invalid("cannot write ", path, ": ", error.message()) : absl::OkStatus();
}

bool IsStream(const std::string& path) {
  std::error_code ignored;
  return DescriptorNamed(path) || fs::is_other(path, ignored);
}

absl::StatusOr<Descriptor> CreateFile(const std::string& path, bool append) {
  GW_RETURN_IF_ERROR(MakeFolderOf(path));
  Descriptor file(
      OpenForWriting(path, O_WRONLY | O_CREAT | (append ? O_APPEND : O_TRUNC) | O_CLOEXEC));
  if (!file.valid()) return SystemError("cannot write " + path);
  return file;
}

absl::Status WriteAll(int fd, absl::string_view bytes, absl::string_view path) {
  while (!bytes.empty()) {
    const ssize_t count = write(fd, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    // Another program may have made a shared terminal or pipe non-blocking.
    if (pollfd ready{fd, POLLOUT}; count < 0 && errno == EAGAIN) {
      poll(&ready, 1, -1);
      continue;
    }
    if (count < 0) return SystemError(absl::StrCat("cannot write ", path));
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

}  // namespace gradwire
