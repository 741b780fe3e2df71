#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/types/span.h"

namespace gradwire {

// Where a data source puts one row.
struct Sample {
  // One for each of the program's inputs, in order, with room for exactly one sample.
  absl::Span<const absl::Span<float>> inputs;
  // A class, from 0.
  int64_t label = 0;
};

// Numbered rows. Every trainer has a source with all the rows, and reads its part of each batch.
class DataSource {
 public:
  virtual ~DataSource() = default;

  virtual int64_t size() const = 0;

  // Fills `sample` with a row in [0, size()). A row must be the same every time, on every trainer.
  // It may be called from any thread, and from several at once.
  virtual absl::Status Read(int64_t row, Sample& sample) const = 0;

  // A hash of the contents, by which trainers with different data are refused. Without one, the
  // size and 64 evenly spaced rows are hashed.
  virtual std::optional<uint64_t> fingerprint() const { return std::nullopt; }
};

}  // namespace gradwire
