#include "trainer/data/standard_input.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "common/base/file.h"

namespace gradwire {
namespace {

absl::StatusOr<std::string> CopyStandardInput() {
  std::error_code error;
  std::string name = std::filesystem::temp_directory_path(error) / "gradwire-stdin-XXXXXX";
  Descriptor copy(error ? -1 : mkostemp(name.data(), O_CLOEXEC));
  if (!copy.valid()) return SystemError("cannot make a copy of standard input in $TMPDIR");
  unlink(name.c_str());
  std::string chunk(1 << 20, ' ');
  while (const ssize_t count = TEMP_FAILURE_RETRY(read(STDIN_FILENO, chunk.data(), chunk.size()))) {
    if (count < 0) return SystemError("cannot read standard input");
    GW_RETURN_IF_ERROR(
        WriteAll(copy.get(), {chunk.data(), size_t(count)}, "a copy of standard input in $TMPDIR"));
  }
  return absl::StrCat("/proc/self/fd/", copy.Release());
}

}  // namespace

absl::StatusOr<std::string> RereadablePath(const std::string& path) {
  if (path == kStandardInput) {
    static const auto* const kCopy = new absl::StatusOr<std::string>(CopyStandardInput());
    return *kCopy;
  }
  if (std::error_code ignored; !std::filesystem::is_other(path, ignored)) return path;
  return Invalid(path, " is a pipe or a device, but data is read more than once; give a file, or ",
                 "--data=- for standard input");
}

}  // namespace gradwire
