#include <algorithm>

#include "common/base/machine.h"
#include "trainer/data/array_files.h"

namespace gradwire {
namespace {

Array::Type IdxType(uint8_t code) {
  constexpr Array::Type kFromEight[] = {{'u', 1}, {'i', 1}, {0},     {'i', 2},
                                        {'i', 4}, {'f', 4}, {'f', 8}};
  return code >= 8 && code <= 14 ? kFromEight[code - 8] : Array::Type{0};
}

absl::StatusOr<Array> ParseIdx(ByteReader& reader) {
  uint8_t word[4] = {};
  GW_ASSIGN_OR_RETURN(size_t count, reader.Read(word, 4));
  if (count == 0) return Invalid("it is empty");
  const Array::Type type = IdxType(word[2]);
  const size_t rank = word[3];
  if (word[0] != 0 || word[1] != 0 || (count == 4 && (!type.Valid() || rank == 0))) {
    return Invalid("it is not an IDX file");
  }
  Shape shape;
  while (count == 4 && shape.size() < rank) {
    GW_ASSIGN_OR_RETURN(count, reader.Read(word, 4));
    shape.push_back(int64_t{word[0]} << 24 | word[1] << 16 | word[2] << 8 | word[3]);
  }
  if (count < 4) return Invalid("it is truncated inside its header");
  GW_ASSIGN_OR_RETURN(Array array, Array::Read(reader, type, shape, true));
  array.pixels = type.kind == 'u';
  return array;
}

absl::StatusOr<Arrays> ParseCifar(ByteReader& reader) {
  constexpr int64_t kPixels = 3 * 32 * 32, kChunk = 1 << 20;
  std::string bytes;
  for (size_t count = kChunk; count == kChunk;) {
    if (bytes.size() > UsableMemoryBytes() / 4) return Exhausted("it is too large for the memory");
    bytes.resize(bytes.size() + kChunk);
    GW_ASSIGN_OR_RETURN(count, reader.Read(bytes.data() + bytes.size() - kChunk, kChunk));
    bytes.resize(bytes.size() - kChunk + count);
  }
  // Some sizes suit both. CIFAR-10's labels are below 10, and CIFAR-100's coarse ones below 20.
  const auto fits = [&](size_t record, uint8_t classes) {
    bool fits = !bytes.empty() && bytes.size() % record == 0;
    for (size_t at = 0; fits && at < bytes.size(); at += record)
      fits = uint8_t(bytes[at]) < classes;
    return fits;
  };
  const int64_t record = fits(kPixels + 1, 10)   ? kPixels + 1
                         : fits(kPixels + 2, 20) ? kPixels + 2
                                                 : 0;
  if (record == 0) {
    return Invalid("it is truncated, or no CIFAR file: its ", bytes.size(),
                   " bytes are not whole records of a label or two and ", kPixels, " pixels");
  }
  const int64_t rows = bytes.size() / record;
  GW_ASSIGN_OR_RETURN(Array images, Array::Allocate({'u', 1}, {rows, 3, 32, 32}));
  GW_ASSIGN_OR_RETURN(Array labels, Array::Allocate({'u', 1}, {rows}));
  for (int64_t row = 0; row < rows; ++row) {
    const char* pixels = bytes.data() + (row + 1) * record - kPixels;
    labels.bytes()[row] = pixels[-1];
    std::copy_n(pixels, kPixels, images.bytes() + row * kPixels);
  }
  images.pixels = true;
  images.name = "image";
  labels.name = "label";
  return Arrays{images, labels};
}

}  // namespace

absl::StatusOr<Array> ReadIdx(const std::string& path) {
  GW_ASSIGN_OR_RETURN(const auto reader, OpenBytes(path));
  absl::StatusOr<Array> array = ParseIdx(*reader);
  if (!array.ok()) return Annotate(array.status(), path);
  array->origin = path;
  return array;
}

absl::StatusOr<Arrays> ReadCifar(const std::string& path) {
  GW_ASSIGN_OR_RETURN(const auto reader, OpenBytes(path));
  absl::StatusOr<Arrays> arrays = ParseCifar(*reader);
  if (!arrays.ok()) return Annotate(arrays.status(), path);
  for (Array& array : *arrays) array.origin = path;
  return arrays;
}

}  // namespace gradwire
