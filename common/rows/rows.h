// Some rows of one table. They hold no memory, and their ids are distinct and in order of bucket.

#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "common/base/raw_vector.h"

namespace gradwire {

// Values or gradients.
struct Rows {
  uint32_t table = 0;
  absl::Span<const uint64_t> ids;
  // [ids, width].
  absl::Span<const float> values;
  // With gradients, how often each id occurred. Only tables that admit by it need it.
  absl::Span<const uint32_t> sightings;
};

// Ids, and room for their values.
struct RowQuery {
  uint32_t table = 0;
  absl::Span<const uint64_t> ids;
  float* values = nullptr;
};

// The same as Rows, with memory of its own.
struct OwnedRows {
  uint32_t table = 0;
  RawVector<uint64_t> ids;
  RawVector<float> values;
  RawVector<uint32_t> sightings;

  Rows view() const { return {table, ids, values, sightings}; }
};

// Asks for the next rows of a table in their saved order: those of `bucket` from the id `first` on,
// and then those of the later buckets. Fewer than `count` come only at the end.
struct RowScan {
  uint32_t table = 0;
  uint32_t bucket = 0;
  uint64_t first = 0;
  uint32_t count = 0;
  bool ids_only = false;
};

}  // namespace gradwire
