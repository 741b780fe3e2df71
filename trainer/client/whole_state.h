// A store's tensors and tables as wholes, for the time between two steps.

#pragma once

#include <optional>

#include "common/rows/row_page.h"
#include "trainer/client/parameter_store.h"

namespace gradwire {

// As in v1::TensorPage.
struct Plane {
  uint32_t tensor = 0;
  uint32_t plane = 0;
  // Room for the whole tensor. To write zeros, it may be empty.
  absl::Span<float> values;
};

// Returns how many updates the tensor has had.
absl::StatusOr<uint64_t> ReadPlane(ParameterStore& store, const v1::Plan& plan, const Plane& plane);
// With a compression, a weight that is as it came keeps its exact value.
absl::Status WritePlane(ParameterStore& store, const v1::Plan& plan, const Plane& plane,
                        std::optional<uint64_t> updates);

// Replaces the rounded weights that a compression has left in the tensors by the pservers' own.
// Returns the tensors that it has written.
absl::StatusOr<std::vector<uint32_t>> ReadExactWeights(ParameterStore& store,
                                                       const StoreContents& contents);

// Here one RowPage stands for all buckets, and its header says only what it has of which table.
absl::StatusOr<RowPage> ReadTable(ParameterStore& store, const v1::Plan& plan, v1::RowPage header);
// The ids are distinct, and in any order.
absl::Status WriteTable(ParameterStore& store, const v1::Plan& plan, const RowPage& whole);

}  // namespace gradwire
