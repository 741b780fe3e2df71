// From the distinct rows of a batch to what a model reads, and back. docs/tables.md has the
// formulas.

#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "proto/program.pb.h"

namespace gradwire {

// A list input of some samples.
struct IdLists {
  std::vector<uint64_t> ids;
  std::vector<float> weights;
  // Where each sample's list ends.
  std::vector<uint32_t> ends;
};

// Lists of rows, each of which becomes one row of the output.
struct Bags {
  size_t width = 0;
  // Each id's place among the rows.
  absl::Span<const uint32_t> positions;
  // Where each list ends among the ids. If it is empty, each id's row is taken as it is.
  absl::Span<const uint32_t> ends;
  // One for each id, or none if all are 1.
  absl::Span<const float> weights;
  v1::Lookup::Pooling pooling = v1::Lookup::SUM;
};

// Adds `factor` times each row of `from` to the row of `to` at its position.
void AddRows(const float* from, float factor, absl::Span<const uint32_t> positions, size_t width,
             float* to);
// The same with a factor of 1, for rows of `from` that begin `stride` floats apart.
void AddStridedRows(const float* from, size_t stride, absl::Span<const uint32_t> positions,
                    size_t width, float* to);

void PoolRows(const Bags& bags, const float* rows, float* pooled);

// Adds to `gradients`, which has the shape of `rows`, in the order of the ids.
void AddRowGradients(const Bags& bags, const float* rows, const float* pooled_gradients,
                     float* gradients);

}  // namespace gradwire
