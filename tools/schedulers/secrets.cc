#include "tools/schedulers/secrets.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "absl/strings/escaping.h"
#include "common/transport/access.h"
#include "common/transport/keys.h"

namespace gradwire {
namespace {

constexpr mode_t kSharedBits = S_IRWXG | S_IRWXO;

// Returns an empty path if the user has no home.
std::filesystem::path StateFolder() {
  std::string state, home;
  ReadText("XDG_STATE_HOME", state);
  ReadText("HOME", home);
  if (state.starts_with('/')) return state + "/gradwire";
  return home.starts_with('/') ? home + "/.local/state/gradwire" : "";
}

// Puts a whole key at `path`, unless another process has been quicker or the folder is read-only.
void CreateKey(const std::filesystem::path& path) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  std::string draft = path.string() + ".XXXXXX";
  const Descriptor file(mkstemp(draft.data()));
  if (!file.valid()) return;
  if (WriteAll(file.get(), NewToken(), draft).ok() && fsync(file.get()) == 0)
    std::filesystem::create_hard_link(draft, path, ignored);
  std::filesystem::remove(draft, ignored);
}

// Returns an empty key if there is none that only this user can read.
std::string UsersKey() {
  const std::filesystem::path folder = StateFolder(), path = folder / "manifest.key";
  if (folder.empty()) return "";
  if (access(path.c_str(), F_OK) != 0) CreateKey(path);
  struct stat file {};
  if (stat(path.c_str(), &file) != 0 || file.st_uid != geteuid() || (file.st_mode & kSharedBits))
    return "";
  return ReadFile(path, 1024).value_or("");
}

}  // namespace

std::string TokenFor(absl::string_view job) {
  const std::string key = UsersKey();
  if (key.empty()) return NewToken();
  return absl::BytesToHexString(Sign(key, "manifest", job));
}

absl::Status MakePrivate(int fd) {
  struct stat file {};
  const auto is_shared = [&] {
    return fstat(fd, &file) == 0 && S_ISREG(file.st_mode) && (file.st_mode & kSharedBits) != 0;
  };
  // Some file systems accept a new mode and keep the old one.
  if (is_shared() && (fchmod(fd, file.st_mode & S_IRWXU) != 0 || is_shared()))
    return Refused("other users can read it, and its mode cannot be changed");
  return absl::OkStatus();
}

}  // namespace gradwire
