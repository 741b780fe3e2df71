// MapFile, and the watch over the files that are mapped.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <map>

#include "common/base/file.h"
#include "common/base/mutex.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

// The mappings that exist, by their first byte.
class Mappings {
 public:
  static Mappings& Get() {
    static auto* const mappings = new Mappings;
    return *mappings;
  }

  void Add(const void* memory, const std::string& path, const struct stat& about) {
    std::error_code ignored;
    MutexLock lock(mutex_);
    files_[memory] = {fs::absolute(path, ignored), about};
  }

  void Remove(const void* memory) {
    MutexLock lock(mutex_);
    files_.erase(memory);
  }

  absl::Status Check() {
    MutexLock lock(mutex_);
    for (const auto& [memory, file] : files_) {
      struct stat now {};
      const struct stat& then = file.about;
      // A file that was removed, or replaced by a rename, lives on unchanged in its mapping.
      if (stat(file.path.c_str(), &now) != 0 || now.st_dev != then.st_dev ||
          now.st_ino != then.st_ino) {
        continue;
      }
      if (now.st_size != then.st_size || now.st_mtim.tv_sec != then.st_mtim.tv_sec ||
          now.st_mtim.tv_nsec != then.st_mtim.tv_nsec) {
        return Refused(file.path, " was changed while it was in use; to replace such a file, ",
                       "write another and rename it");
      }
    }
    return absl::OkStatus();
  }

  const char* PathAt(const void* address) {
    MutexLock lock(mutex_);
    auto file = files_.upper_bound(address);
    if (file == files_.begin()) return nullptr;
    --file;
    const char* end = static_cast<const char*>(file->first) + file->second.about.st_size;
    return address < end ? file->second.path.c_str() : nullptr;
  }

 private:
  struct File {
    std::string path;
    struct stat about;
  };

  Mutex mutex_;
  std::map<const void*, File> files_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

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
  Mappings::Get().Add(memory, path, about);
  const auto unmap = [size](void* mapped) {
    Mappings::Get().Remove(mapped);
    munmap(mapped, size);
  };
  return MappedFile{{static_cast<const char*>(memory), size}, {memory, unmap}};
}

absl::Status CheckMappedFiles() { return Mappings::Get().Check(); }

const char* MappedPathAt(const void* address) { return Mappings::Get().PathAt(address); }

}  // namespace gradwire
