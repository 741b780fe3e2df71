#include "trainer/data/idx.h"

#include <zlib.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <filesystem>

#include "common/base/fingerprint.h"

namespace gradwire {
namespace {

enum Type : uint8_t {
  kUint8 = 8,
  kInt8 = 9,
  kInt16 = 11,
  kInt32 = 12,
  kFloat32 = 13,
  kFloat64 = 14
};

// 0 for an unknown type.
size_t WidthOf(uint8_t type) {
  if (type == kUint8 || type == kInt8) return 1;
  if (type == kInt32 || type == kFloat32) return 4;
  return type == kInt16 ? 2 : type == kFloat64 ? 8 : 0;
}

uint64_t BigEndian(const uint8_t* bytes, size_t width) {
  uint64_t value = 0;
  for (size_t i = 0; i < width; ++i) value = value << 8 | bytes[i];
  return value;
}

}  // namespace

class IdxArray::File {
 public:
  explicit File(const std::string& path)
      : path_(path), file_(gzopen(path.c_str(), "rbe"), gzclose) {
    if (file_) gzbuffer(file_.get(), 1 << 18);
  }

  bool is_open() const { return file_ != nullptr; }

  // The most that it can yield. Deflate packs at most 1032 bytes into one.
  uint64_t Capacity() {
    std::error_code unknown;
    const uint64_t size = std::filesystem::file_size(path_, unknown);
    return unknown ? UINT64_MAX : gzdirect(file_.get()) ? size : size * 1032;
  }

  // Returns how many bytes it read, which is less than `size` only at the end.
  absl::StatusOr<size_t> Read(uint8_t* destination, size_t size) {
    const size_t count = gzfread(destination, 1, size, file_.get());
    int code = Z_OK;
    gzerror(file_.get(), &code);
    if (code == Z_OK) return count;
    if (code == Z_ERRNO) return SystemError("cannot read it");
    return code == Z_BUF_ERROR ? Invalid("it is truncated: its gzip stream ends early")
                               : Invalid("it is corrupt: its gzip stream is damaged");
  }

 private:
  const std::string path_;
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

absl::StatusOr<IdxArray> IdxArray::Read(const std::string& path) {
  File file(path);
  if (!file.is_open()) return SystemError("cannot read " + path);
  IdxArray array;
  GW_RETURN_IF_ERROR(Annotate(array.ReadHeader(file), path));
  GW_RETURN_IF_ERROR(Annotate(array.ReadElements(file), path));
  return array;
}

absl::Status IdxArray::ReadHeader(File& file) {
  uint8_t word[4] = {};
  GW_ASSIGN_OR_RETURN(size_t count, file.Read(word, 4));
  if (count == 0) return Invalid("it is empty");
  type_ = word[2];
  const size_t rank = word[3];
  if (word[0] != 0 || word[1] != 0 || (count == 4 && (WidthOf(type_) == 0 || rank == 0))) {
    return Invalid("it is not an IDX file");
  }
  while (count == 4 && shape_.size() < rank) {
    GW_ASSIGN_OR_RETURN(count, file.Read(word, 4));
    shape_.push_back(BigEndian(word, 4));
  }
  if (count < 4) return Invalid("it is truncated inside its header");
  if (shape_[0] == 0) return Invalid("it has no rows");
  return ValidateShape(shape_);
}

absl::Status IdxArray::ReadElements(File& file) {
  byte_count_ = ElementCount(shape_) * WidthOf(type_);
  absl::Status truncated = Invalid("it is truncated: its header promises ", byte_count_,
                                   " bytes for the shape ", FormatShape(shape_));
  if (byte_count_ > file.Capacity()) return truncated;
  GW_ASSIGN_OR_RETURN(memory_, AllocateHost(byte_count_ / sizeof(float) + 1));
  // Asking for one more byte makes zlib check the checksum.
  GW_ASSIGN_OR_RETURN(const size_t count, file.Read(bytes(), byte_count_ + 1));
  if (count < byte_count_) return truncated;
  if (count > byte_count_) {
    return Invalid("it holds more than its header's shape ", FormatShape(shape_));
  }
  return absl::OkStatus();
}

double IdxArray::At(size_t index) const {
  const uint64_t bits = BigEndian(bytes() + index * WidthOf(type_), WidthOf(type_));
  switch (type_) {
    case kInt8:
      return static_cast<int8_t>(bits);
    case kInt16:
      return static_cast<int16_t>(bits);
    case kInt32:
      return static_cast<int32_t>(bits);
    case kFloat32:
      return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case kFloat64:
      return std::bit_cast<double>(bits);
    default:
      return bits;
  }
}

void IdxArray::ToFloats(size_t first, absl::Span<float> values) const {
  if (type_ == kUint8) {
    const uint8_t* pixels = bytes() + first;
    std::transform(pixels, pixels + values.size(), values.begin(),
                   [](uint8_t p) { return p / 255.0f; });
    return;
  }
  for (float& value : values) value = At(first++);
}

uint64_t IdxArray::Hash(uint64_t seed) const {
  seed = Fingerprint(AsBytes(absl::MakeSpan(shape_)), seed + type_);
  return Fingerprint(AsBytes(absl::MakeSpan(bytes(), byte_count_)), seed);
}

}  // namespace gradwire
