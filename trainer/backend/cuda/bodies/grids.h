// The three ways in which a kernel's threads share its work. Each wraps a body, which does one
// thread's part. There are no atomics, and the order of every sum follows from the shape alone, so
// results are the same in every run, and the host can run the same code.

#pragma once

#include <cmath>

#include "trainer/backend/batch_norm.h"
#include "trainer/backend/cuda/bodies/access.h"
#include "trainer/backend/cuda/bodies/divisor.h"

namespace gradwire::cuda {

// In each block.
inline constexpr unsigned kThreads = 256;

// Calls `body(index)` for each index below `count`, in any order.
template <typename Body>
struct Each {
  // Enough to fill any GPU several times. Beyond that a thread takes several indices.
  static constexpr int64_t kMaxBlocks = 4096;

  GW_PORTABLE int64_t blocks() const {
    return count > kMaxBlocks * kThreads ? kMaxBlocks : (count - 1) / kThreads + 1;
  }
  GW_PORTABLE void Run(unsigned block, unsigned thread) const {
    const int64_t step = blocks() * kThreads;
    GW_NO_UNROLL
    for (int64_t i = int64_t{block} * kThreads + thread; i < count; i += step) body(i);
  }

  int64_t count;
  Body body;
};

// One thread's share of a tensor [groups, rows, columns]: some rows of a few neighbouring columns
// of one group.
struct Lane {
  // Calls `use(index, load(index))` with the index of each row's first element. `kAhead` rows are
  // loaded before any is used, which hides the memory's latency.
  template <int kAhead, typename Load, typename Use>
  GW_PORTABLE void ForEachRow(const Load& load, const Use& use) const {
    int64_t index = first;
    GW_NO_UNROLL
    for (; index + (kAhead - 1) * step < end; index += kAhead * step) {
      decltype(load(index)) loaded[kAhead];
      GW_UNROLL
      for (int i = 0; i < kAhead; ++i) loaded[i] = load(index + i * step);
      GW_UNROLL
      for (int i = 0; i < kAhead; ++i) use(index + i * step, loaded[i]);
    }
    GW_NO_UNROLL
    for (; index < end; index += step) use(index, load(index));
  }

  int64_t group, part, column;
  // In elements.
  int64_t first, end, step;
  // The first row, and the rows between it and the next.
  int64_t row, row_step;
};

// Cuts such a tensor into blocks. A block's threads go across the columns first, so that neighbours
// read neighbours; then down the rows; then over the groups.
struct Tiling {
  GW_PORTABLE int64_t blocks() const {
    return (((shape.outer - 1) >> group_bits()) + 1) * parts * tiles;
  }
  GW_PORTABLE int group_bits() const { return 8 - column_bits - row_bits; }

  // The thread has no work unless `Has` the lane.
  GW_PORTABLE Lane LaneOf(unsigned block, unsigned thread) const {
    const int64_t tile = block % tiles, part = block / tiles % parts;
    const int64_t group =
        (block / tiles / parts << group_bits()) + (thread >> (column_bits + row_bits));
    const int64_t column = ((tile << column_bits) + (thread & ((1 << column_bits) - 1))) * width;
    const int64_t row = part * part_rows + (thread >> column_bits & ((1 << row_bits) - 1));
    const int64_t last = (part + 1) * part_rows, origin = group * shape.size * shape.inner + column;
    return {group,
            part,
            column,
            origin + row * shape.inner,
            origin + (last < shape.size ? last : shape.size) * shape.inner,
            shape.inner << row_bits,
            row,
            int64_t{1} << row_bits};
  }
  GW_PORTABLE bool Has(const Lane& lane) const {
    return lane.group < shape.outer && lane.column < shape.inner;
  }

  Around shape;
  // The columns of one thread.
  int width = 1;
  // A block has 2^column_bits threads across, and 2^row_bits down.
  int column_bits = 0, row_bits = 0;
  // The blocks across a group, and down it, where each has `part_rows` rows.
  Divisor tiles, parts;
  int64_t part_rows = 0;
};
static_assert(kThreads == 1 << 8);

// Calls `body(lane)` for each lane, in any order.
template <typename Body>
struct Tiled {
  GW_PORTABLE int64_t blocks() const { return tiling.blocks(); }
  GW_PORTABLE void Run(unsigned block, unsigned thread) const {
    const Lane lane = tiling.LaneOf(block, thread);
    if (tiling.Has(lane)) body(lane);
  }

  Tiling tiling;
  Body body;
};

// Adds two pairs, or with `largest` takes the larger of each.
GW_PORTABLE SumPair Merge(SumPair a, SumPair b, bool largest) {
  if (!largest) return {a.plain + b.plain, a.weighted + b.weighted};
  return {b.plain > a.plain ? b.plain : a.plain, b.weighted > a.weighted ? b.weighted : a.weighted};
}

// Reduces the rows of each group's parts. `source(lane, pairs)` merges a lane's rows into one pair
// for each of its columns. The block merges those in shared memory, and calls
// `sink(group * parts + part, column, pair)`.
template <typename Source, typename Sink>
struct Reduced {
  static constexpr int kWidth = Source::kWidth;

  // The padding spreads the columns of a thread over the memory's banks.
  struct Shared {
    double plain[kWidth][kThreads + 4], weighted[kWidth][kThreads + 4];
  };

  GW_PORTABLE int64_t blocks() const { return tiling.blocks(); }

  GW_PORTABLE void Run(unsigned block, unsigned thread, Shared& shared) const {
    const Lane lane = tiling.LaneOf(block, thread);
    if (!tiling.Has(lane)) return;
    SumPair pairs[kWidth];
    GW_UNROLL
    for (int i = 0; i < kWidth; ++i) pairs[i] = Neutral();
    source(lane, pairs);
    GW_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      shared.plain[i][thread] = pairs[i].plain;
      shared.weighted[i][thread] = pairs[i].weighted;
    }
  }

  // Runs once all the block's threads have left Run. The threads above each other share out their
  // columns.
  GW_PORTABLE void Finish(unsigned block, unsigned thread, const Shared& shared) const {
    const Lane lane = tiling.LaneOf(block, thread);
    if (!tiling.Has(lane)) return;
    const int rows = 1 << tiling.row_bits, own = thread >> tiling.column_bits & (rows - 1);
    const int top = thread - (own << tiling.column_bits);
    for (int i = own; i < kWidth; i += rows) {
      SumPair total = Neutral();
      for (int row = 0; row < rows; ++row) {
        const int other = top + (row << tiling.column_bits);
        total = Merge(total, {shared.plain[i][other], shared.weighted[i][other]}, largest);
      }
      sink(lane.group * tiling.parts + lane.part, lane.column + i, total);
    }
  }

  GW_PORTABLE SumPair Neutral() const {
    return largest ? SumPair{-INFINITY, -INFINITY} : SumPair{};
  }

  Tiling tiling;
  bool largest;
  Source source;
  Sink sink;
};

}  // namespace gradwire::cuda
