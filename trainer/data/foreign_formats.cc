#include "trainer/data/foreign_formats.h"

#include <string_view>

namespace gradwire {
namespace {

using namespace std::string_view_literals;

constexpr char kUnpack[] = "unpack it, or pack it with gzip";
constexpr char kConvert[] = "convert it to CSV, Parquet or .npz";

struct Signature {
  const char* format;
  const char* advice;
  std::string_view bytes;
  size_t offset = 0;
};

constexpr Signature kSignatures[] = {
    {"packed with bzip2", kUnpack, "1AY&SY", 4},
    {"packed with xz", kUnpack,
     "\xfd"
     "7zXZ"},
    {"packed with lzma", kUnpack, "]\0\0"sv},
    {"packed with Zstandard", kUnpack, "\x28\xb5\x2f\xfd"},
    {"packed with LZ4", kUnpack, "\x04\x22\x4d\x18"},
    {"a 7-Zip archive", kUnpack, "7z\xbc\xaf"},
    {"a RAR archive", kUnpack, "Rar!\x1a"},
    {"a tar archive", "unpack it", "ustar\0"sv, 257},
    {"a tar archive", "unpack it", "ustar  \0"sv, 257},
    {"a gzipped Parquet file", "unpack it", "PAR1\x15"},
    {"an Arrow or Feather file", kConvert, "ARROW1\0"sv},
    {"an Avro file", kConvert, "Obj\x01"},
    {"an HDF5 file", kConvert, "\x89HDF"},
    {"a MATLAB file", kConvert, "MATLAB 5.0 MAT-file"},
    {"a SQLite database", kConvert, "SQLite format 3"},
    {"an Excel workbook", "save it as CSV", "\xd0\xcf\x11\xe0"},
    {"a Python pickle", kConvert, "\x80\x02"},
    {"a Python pickle", kConvert, "\x80\x03"},
    {"a Python pickle", kConvert, "\x80\x04"},
    {"a Python pickle", kConvert, "\x80\x05"},
    {"a PNG image", "put the images into an .npz", "\x89PNG"},
    {"a JPEG image", "put the images into an .npz", "\xff\xd8\xff"},
    {"a pointer of Git LFS", "fetch the file with `git lfs pull`", "version https://git-lfs"},
};

}  // namespace

absl::Status CheckNotForeign(absl::string_view start) {
  const std::string_view bytes(start.data(), start.size());
  for (const Signature& signature : kSignatures) {
    if (bytes.substr(std::min(signature.offset, bytes.size())).starts_with(signature.bytes))
      return Invalid("it is ", signature.format, ", which Gradwire does not read; ",
                     signature.advice);
  }
  return absl::OkStatus();
}

}  // namespace gradwire
