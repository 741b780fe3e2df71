#include "trainer/backend/cuda/tiling.h"

#include <algorithm>
#include <bit>

namespace gradwire::cuda {
namespace {

// About two blocks for each multiprocessor of a large GPU.
constexpr int64_t kFullGpu = 256;

int64_t DivideUp(int64_t a, int64_t b) { return (a - 1) / b + 1; }

// The fewest bits that count to `count`.
int BitsFor(int64_t count) { return std::bit_width(static_cast<uint64_t>(count - 1)); }

// With the rows in one part, and about `min_rows` of them for each thread, or more.
Tiling Uncut(Around shape, int width, int max_column_bits, int64_t min_rows) {
  Tiling tiling{.shape = shape, .width = width, .part_rows = shape.size};
  tiling.column_bits = std::min(max_column_bits, BitsFor(shape.inner / width));
  tiling.row_bits = std::min(8 - tiling.column_bits, BitsFor(DivideUp(shape.size, min_rows)));
  tiling.tiles = DivideUp(shape.inner / width, 1 << tiling.column_bits);
  return tiling;
}

// Cuts the rows into parts until there are `blocks` blocks, or a thread has only `min_rows` rows.
Tiling Cut(Tiling tiling, int64_t blocks, int64_t min_rows) {
  const int64_t rows = tiling.shape.size;
  const int64_t parts =
      std::min(DivideUp(blocks, tiling.blocks()), DivideUp(rows, min_rows << tiling.row_bits));
  tiling.part_rows = DivideUp(rows, parts);
  tiling.parts = DivideUp(rows, tiling.part_rows);
  return tiling;
}

// Narrower blocks are more blocks. Four threads across still read 64 bytes in a row.
Tiling ForReduction(Around shape, int width) {
  int bits = 5;
  while (bits > 2 && Uncut(shape, width, bits, 4).blocks() < kFullGpu) --bits;
  return Uncut(shape, width, bits, 4);
}

}  // namespace

Tiling TilingOf(Around shape, int width) {
  return Cut(Uncut(shape, width, 5, 8), 16 * kFullGpu, 16);
}

Reduction::Reduction(Around shape, int width) : first_(ForReduction(shape, width)) {
  if (first_.blocks() < kFullGpu / 2) first_ = Cut(first_, 2 * kFullGpu, 32);
  second_ = ForReduction({shape.outer, first_.parts.value(), shape.inner}, 1);
}

Contents Reduction::Partials() const {
  return {first_.parts.value() == 1 ? 0 : 2 * second_.shape.count(), DType::kFloat64};
}

}  // namespace gradwire::cuda
