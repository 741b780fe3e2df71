#include "common/base/disk.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

namespace gradwire {
namespace {

namespace fs = std::filesystem;

class RealFile : public Disk::File {
 public:
  RealFile(std::string path, Descriptor file) : path_(std::move(path)), file_(std::move(file)) {}

  absl::Status Append(absl::string_view bytes) override {
    return WriteAll(file_.get(), bytes, path_);
  }
  absl::Status Sync() override {
    return fsync(file_.get()) == 0 ? absl::OkStatus() : SystemError("cannot write " + path_);
  }

 private:
  const std::string path_;
  const Descriptor file_;
};

class SystemDisk : public Disk {
 public:
  absl::StatusOr<std::unique_ptr<File>> Create(const std::string& path) override {
    GW_ASSIGN_OR_RETURN(Descriptor file, CreateFile(path));
    return std::unique_ptr<File>(new RealFile(path, std::move(file)));
  }

  absl::StatusOr<MappedFile> Read(const std::string& path) override {
    // A pipe would never end.
    if (std::error_code ignored; fs::is_other(path, ignored)) return Invalid(path, " is no file");
    return MapFile(path);
  }

  absl::StatusOr<bool> Exists(const std::string& path) override {
    if (access(path.c_str(), F_OK) == 0) return true;
    if (errno == ENOENT || errno == ENOTDIR) return false;
    return SystemError("cannot read " + path);
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (!error || error == std::errc::no_such_file_or_directory) return names;
    return Invalid("cannot read ", folder, ": ", error.message());
  }

  absl::Status Rename(const std::string& from, const std::string& to) override {
    return rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus()
                                                 : SystemError("cannot write " + to);
  }

  absl::Status Link(const std::string& from, const std::string& to) override {
    if (link(from.c_str(), to.c_str()) == 0 || errno == EEXIST) return absl::OkStatus();
    if (errno == ENOENT) return SystemError("cannot write " + to);
    GW_ASSIGN_OR_RETURN(const MappedFile file, MapFile(from));
    return WriteFileAtomically(to, {file.bytes});
  }

  void Remove(const std::string& path) override {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  void SyncFolder(const std::string& folder) override {
    const Descriptor handle(open(folder.c_str(), O_RDONLY | O_CLOEXEC));
    if (handle.valid()) fsync(handle.get());
  }
};

}  // namespace

Disk& RealDisk() {
  static Disk* const disk = new SystemDisk;
  return *disk;
}

}  // namespace gradwire
