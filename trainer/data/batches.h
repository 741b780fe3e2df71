// Which rows each trainer reads at each step: a pure function, so any step can be done again.

#pragma once

#include <cstdint>

namespace gradwire {

struct BatchOrder {
  int64_t rows = 0;
  int64_t batch_size = 0;
  bool shuffle = false;
  uint64_t seed = 0;
  // As in DataSource.
  int64_t window = rows;

  // An epoch's last, shorter batch is kept.
  int64_t steps_per_epoch() const { return (rows - 1) / batch_size + 1; }
  // Steps count from 1, and epochs from 0.
  int64_t EpochOf(int64_t step) const { return (step - 1) / steps_per_epoch(); }
  int64_t SizeOf(int64_t step) const;
  // The row of sample `index` in a step's global batch.
  int64_t RowOf(int64_t step, int64_t index) const;
};

struct BatchPart {
  int64_t first = 0;
  int64_t size = 0;
};

// Parts are contiguous, and the first slices take one more: 8 samples give 3, 3 and 2.
BatchPart PartOf(int64_t batch_size, int slice, int slices);

}  // namespace gradwire
