#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"

namespace gradwire {

// An entry of a list input.
struct WeightedId {
  uint64_t id = 0;
  float weight = 1;
};

// Where a data source puts one row.
struct Sample {
  // Both have one entry for each of the program's inputs, in order. Of the two, the one that suits
  // the input's type has room for exactly one sample, and the other is empty. For a list both are.
  absl::Span<const absl::Span<float>> inputs;
  absl::Span<const absl::Span<int64_t>> ids;
  // For cross entropy: a class, from 0.
  int64_t label = 0;
  // For the other losses: one value for each of the model's outputs.
  absl::Span<float> target;
  // One for each input too. They start empty, and those of list inputs are to be added to.
  absl::Span<std::vector<WeightedId>> lists;
  // Multiplies the row's loss. Only a log with a --weight_column sets it.
  float weight = 1;
};

// Numbered rows. Every trainer has a source with all the rows, and reads its part of each batch.
class DataSource {
 public:
  virtual ~DataSource() = default;

  virtual int64_t size() const = 0;

  // Fills `sample` with a row in [0, size()). A row must be the same every time, on every trainer.
  // It may be called from any thread, and from several at once.
  virtual absl::Status Read(int64_t row, Sample& sample) const = 0;

  // A hint that these rows are about to be read, so that their cache misses can overlap.
  virtual void Prefetch(absl::Span<const int64_t> /*rows*/) const {}

  // A hash of the contents, by which trainers with different data are refused. Without one, the
  // size and 64 evenly spaced rows are hashed.
  virtual std::optional<uint64_t> fingerprint() const { return std::nullopt; }

  // Training takes the rows in runs of this many, one after another, and shuffles only within each.
  // A source that cannot jump about then needs only one run at hand.
  virtual int64_t window() const { return size(); }
};

}  // namespace gradwire
