#include "common/base/disk.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <future>

#include "common/base/direct_io.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

// Fills one buffer while it writes the other past the page cache. Filling that cache would take
// more processor time than the rest of a checkpoint, and would push out the job's data.
class RealFile : public Disk::File {
 public:
  RealFile(std::string path, Descriptor file) : path_(std::move(path)), file_(std::move(file)) {}

  absl::Status Append(absl::string_view bytes) override {
    while (!bytes.empty()) {
      const size_t count = bytes.copy(filling_ + used_, kBufferBytes - used_);
      bytes.remove_prefix(count);
      used_ += count;
      if (used_ < kBufferBytes) continue;
      GW_RETURN_IF_ERROR(AwaitWrite());
      write_ = std::async(&RealFile::Write, this, TakeBuffer());
    }
    return absl::OkStatus();
  }
  absl::Status Sync() override {
    GW_RETURN_IF_ERROR(AwaitWrite());
    GW_RETURN_IF_ERROR(Write(TakeBuffer()));
    return fsync(file_.get()) == 0 ? absl::OkStatus() : SystemError("cannot write " + path_);
  }

 private:
  static constexpr size_t kBufferBytes = 2 << 20;

  absl::string_view TakeBuffer() {
    char* const other = buffers_[filling_ == buffers_[0]];
    return {std::exchange(filling_, other), std::exchange(used_, 0)};
  }
  absl::Status AwaitWrite() { return write_.valid() ? write_.get() : absl::OkStatus(); }
  absl::Status Write(absl::string_view bytes) const {
    const auto direct = [&] { return write(file_.get(), bytes.data(), bytes.size()); };
    if (bytes.size() == kBufferBytes) bytes.remove_prefix(direct_io::Try(file_.get(), direct));
    return WriteAll(file_.get(), bytes, path_);
  }

  alignas(direct_io::kAlignment) char buffers_[2][kBufferBytes];
  char* filling_ = buffers_[0];
  size_t used_ = 0;
  const std::string path_;
  const Descriptor file_;
  // Last, so that the write ends before what it uses.
  std::future<absl::Status> write_;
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

  absl::StatusOr<Reader> Open(const std::string& path) override {
    GW_ASSIGN_OR_RETURN(const MappedFile file, Read(path));
    const auto read = [file](uint64_t offset, size_t size) {
      const absl::string_view bytes = file.bytes.substr(offset, size);
      const size_t before = offset % getpagesize();
      const auto drop = [file, bytes, before](const void*) {
        if (!bytes.empty())
          madvise(const_cast<char*>(bytes.data()) - before, before + bytes.size(), MADV_DONTNEED);
      };
      return MappedFile{bytes, {bytes.data(), drop}};
    };
    // What is not mapped lies in the heap, where dropping pages would clear them.
    return MappedPathAt(file.bytes.data()) ? Reader{file.bytes.size(), read} : Disk::Open(path);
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

  absl::StatusOr<bool> Link(const std::string& from, const std::string& to) override {
    if (link(from.c_str(), to.c_str()) == 0 || errno == EEXIST) return true;
    if (errno == ENOENT) return SystemError("cannot write " + to);
    GW_ASSIGN_OR_RETURN(const MappedFile file, MapFile(from));
    GW_RETURN_IF_ERROR(WriteFileAtomically(to, {file.bytes}));
    return false;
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

class SystemDiskThatCopies : public SystemDisk {
 public:
  absl::StatusOr<MappedFile> Read(const std::string& path) override {
    GW_ASSIGN_OR_RETURN(const Reader reader, Open(path));
    return reader.read(0, reader.size);
  }

  absl::StatusOr<Reader> Open(const std::string& path) override {
    const auto file =
        std::make_shared<Descriptor>(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat about {};
    if (!file->valid() || fstat(file->get(), &about) != 0)
      return SystemError("cannot read " + path);
    if (!S_ISREG(about.st_mode)) return Invalid(path, " is no file");
    const auto read = [file, path](uint64_t offset, size_t size) -> absl::StatusOr<MappedFile> {
      const size_t before = offset % direct_io::kAlignment, end = before + size;
      const uint64_t start = offset - before;
      const std::shared_ptr<char[]> bytes = direct_io::NewBuffer(direct_io::Aligned(end));
      const auto direct = [&] {
        return pread(file->get(), bytes.get(), direct_io::Aligned(end), start);
      };
      constexpr size_t kLeastDirect = 64 << 10;
      for (size_t done = size < kLeastDirect ? 0 : direct_io::Try(file->get(), direct);
           done < end;) {
        const ssize_t count = pread(file->get(), &bytes[done], end - done, start + done);
        if (count == 0) return absl::DataLossError(path + " was cut short while it was being read");
        if (count < 0 && errno != EINTR) return SystemError("cannot read " + path);
        done += std::max<ssize_t>(count, 0);
      }
      return MappedFile{{&bytes[before], size}, bytes};
    };
    return Reader{uint64_t(about.st_size), read};
  }
};

}  // namespace

absl::StatusOr<Disk::Reader> Disk::Open(const std::string& path) {
  GW_ASSIGN_OR_RETURN(const MappedFile file, Read(path));
  const auto read = [file](uint64_t offset, size_t size) {
    return MappedFile{file.bytes.substr(offset, size), file.owner};
  };
  return Reader{file.bytes.size(), read};
}

Disk& CopyingDisk() {
  static Disk* const disk = new SystemDiskThatCopies;
  return *disk;
}

Disk& RealDisk() {
  static Disk* const disk = new SystemDisk;
  return *disk;
}

}  // namespace gradwire
