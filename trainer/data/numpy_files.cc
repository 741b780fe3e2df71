#include <zip.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/report.h"
#include "trainer/data/array_files.h"

namespace gradwire {
namespace {

// The header is a Python dictionary: {'descr': '<f4', 'fortran_order': False, 'shape': (3, 2), }.
absl::string_view ValueOf(absl::string_view header, absl::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  return colon == header.npos ? "" : absl::StripAsciiWhitespace(header.substr(colon + 1));
}

absl::StatusOr<std::string> ReadHeader(ByteReader& reader) {
  constexpr uint32_t kMaxHeader = 1 << 16;
  char magic[8] = {};
  GW_RETURN_IF_ERROR(reader.Read(magic, sizeof magic).status());
  if (std::memcmp(magic, "\x93NUMPY", 6) != 0) return Invalid("it is not a NumPy array");
  uint32_t size = 0;
  GW_RETURN_IF_ERROR(reader.Read(&size, magic[6] == 1 ? 2 : 4).status());
  if (size > kMaxHeader) return Invalid("its header claims to be ", size, " bytes long");
  std::string header(size, 0);
  GW_ASSIGN_OR_RETURN(const size_t count, reader.Read(header.data(), size));
  if (size == 0 || count < size) return Invalid("it is truncated inside its header");
  return header;
}

absl::StatusOr<Shape> ParseShape(absl::string_view text) {
  const size_t end = text.find(')');
  if (!absl::StartsWith(text, "(") || end == text.npos) return Invalid("its header has no shape");
  Shape shape;
  for (const absl::string_view size :
       absl::StrSplit(text.substr(1, end - 1), ',', absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(absl::StripSuffix(size, "L"), &shape.emplace_back())) {
      return Invalid("its header's shape is malformed");
    }
  }
  return shape;
}

absl::StatusOr<Array> FromFortranOrder(const Array& stored) {
  GW_ASSIGN_OR_RETURN(Array array, Array::Allocate(stored.type, stored.shape));
  const Shape& shape = array.shape;
  const int64_t count = ElementCount(shape), width = array.type.width;
  for (int64_t from = 0; from < count; ++from) {
    int64_t rest = from, to = 0;
    for (const int64_t size : shape) to = to * size + std::exchange(rest, rest / size) % size;
    std::memcpy(array.bytes() + to * width, stored.bytes() + from * width, width);
  }
  return array;
}

// UNIMPLEMENTED if it is sound but holds no rows of numbers.
absl::StatusOr<Array> ParseNpy(ByteReader& reader) {
  GW_ASSIGN_OR_RETURN(const std::string header, ReadHeader(reader));
  absl::string_view descr = ValueOf(header, "descr");
  if (descr.size() < 5) return Invalid("its header has no type");
  Array::Type type{descr[2] == 'b' ? 'u' : descr[2], size_t(descr[3] - '0')};
  if (descr[0] != descr[4] || !type.Valid()) {
    return absl::UnimplementedError(absl::StrCat(
        "its type ",
        descr[0] == '[' ? "of named fields" : Printable(descr.substr(0, descr.find(','))),
        " is not a plain number; convert it with astype"));
  }
  GW_ASSIGN_OR_RETURN(const Shape shape, ParseShape(ValueOf(header, "shape")));
  if (shape.empty()) return absl::UnimplementedError("it is a scalar");
  GW_ASSIGN_OR_RETURN(Array array, Array::Read(reader, type, shape, descr[1] == '>'));
  if (!absl::StartsWith(ValueOf(header, "fortran_order"), "True")) return array;
  return FromFortranOrder(array);
}

class ZipMember : public ByteReader {
 public:
  ZipMember(zip_file_t* file, uint64_t capacity) : file_(file, zip_fclose), capacity_(capacity) {}

  uint64_t Capacity() override { return capacity_; }

  absl::StatusOr<size_t> Read(void* destination, size_t size) override {
    size_t done = 0;
    while (done < size) {
      const int64_t count = zip_fread(file_.get(), static_cast<char*>(destination) + done,
                                      std::min<size_t>(size - done, 1 << 30));
      if (count < 0) return Invalid("it is corrupt: ", zip_file_strerror(file_.get()));
      if (count == 0) break;
      done += count;
    }
    return done;
  }

 private:
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file_;
  const uint64_t capacity_;
};

absl::StatusOr<Array> ParseMember(zip_t* zip, const zip_stat_t& stat, uint64_t file_size) {
  zip_file_t* file = zip_fopen_index(zip, stat.index, 0);
  if (file == nullptr) return Invalid("it cannot be unpacked: ", zip_strerror(zip));
  const uint64_t ratio = stat.comp_method == ZIP_CM_STORE ? 1 : kMaxDeflateRatio;
  ZipMember member(file, std::min(stat.size, std::min(stat.comp_size, file_size) * ratio));
  return ParseNpy(member);
}

}  // namespace

absl::StatusOr<Array> ReadNpy(const std::string& path) {
  GW_ASSIGN_OR_RETURN(const auto reader, OpenBytes(path));
  absl::StatusOr<Array> array = ParseNpy(*reader);
  if (!array.ok()) return Annotate(array.status(), path);
  array->origin = path;
  return array;
}

absl::StatusOr<Arrays> ReadNpz(const std::string& path, std::vector<std::string>& skipped) {
  const std::unique_ptr<zip_t, void (*)(zip_t*)> zip(zip_open(path.c_str(), ZIP_RDONLY, nullptr),
                                                     zip_discard);
  std::error_code error;
  const uint64_t file_size = std::filesystem::file_size(path, error);
  if (zip == nullptr || error) {
    return Invalid(path, ": it is truncated, damaged or gzipped, and no whole zip file");
  }
  Arrays arrays;
  bool any_without_rows = false;
  for (int64_t i = 0; i < zip_get_num_entries(zip.get(), 0); ++i) {
    zip_stat_t stat;
    if (zip_stat_index(zip.get(), i, 0, &stat) != 0) return Invalid(path, ": it is damaged");
    absl::string_view name = stat.name;
    if (!absl::ConsumeSuffix(&name, ".npy")) continue;
    const std::string origin = absl::StrCat(path, ": array '", Printable(name), "'");
    absl::StatusOr<Array> array = ParseMember(zip.get(), stat, file_size);
    any_without_rows |= absl::IsOutOfRange(array.status());
    if (absl::IsUnimplemented(array.status()) || absl::IsOutOfRange(array.status())) {
      skipped.push_back(absl::StrCat("array '", Printable(name), "': ", array.status().message()));
      continue;
    }
    if (!array.ok()) return Annotate(array.status(), origin);
    array->name = std::string(name);
    array->origin = origin;
    arrays.push_back(*std::move(array));
  }
  if (arrays.empty() && any_without_rows) return absl::OutOfRangeError(path + ": it has no rows");
  if (arrays.empty() && skipped.empty()) {
    return Invalid(path,
                   ": it is a zip file with no NumPy arrays; unpack it, or save it as .npz or CSV");
  }
  return arrays;
}

}  // namespace gradwire
