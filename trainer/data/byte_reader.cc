#include "trainer/data/byte_reader.h"

#include <zlib.h>

#include <filesystem>

#include "trainer/data/parquet.h"
#include "trainer/data/standard_input.h"

namespace gradwire {
namespace {

class FileReader : public ByteReader {
 public:
  FileReader(gzFile file, uint64_t size) : file_(file, gzclose), size_(size) {
    gzbuffer(file, 1 << 17);
  }

  uint64_t Capacity() override { return gzdirect(file_.get()) ? size_ : size_ * kMaxDeflateRatio; }

  absl::StatusOr<size_t> Read(void* destination, size_t size) override {
    const size_t count = gzfread(destination, 1, size, file_.get());
    int code = Z_OK;
    gzerror(file_.get(), &code);
    if (code == Z_OK) return count;
    if (code == Z_ERRNO) return SystemError("cannot read it");
    return code == Z_BUF_ERROR ? Invalid("it is truncated: its gzip stream ends early")
                               : Invalid("it is corrupt: its gzip stream is damaged");
  }

 private:
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
  const uint64_t size_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ByteReader>> OpenBytes(const std::string& path) {
  GW_ASSIGN_OR_RETURN(const std::string real_path, RereadablePath(path));
  if (IsParquet(path)) return OpenParquet(path);
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(real_path, error);
  if (error) return Invalid("cannot read ", path, ": ", error.message());
  gzFile file = gzopen(real_path.c_str(), "rbe");
  if (file == nullptr) return SystemError("cannot read " + path);
  return std::make_unique<FileReader>(file, size);
}

}  // namespace gradwire
