// A store's tensors and tables as wholes, whichever partitions hold them. These calls are for the
// time between two steps.

#pragma once

#include <optional>

#include "common/rows/row_page.h"
#include "trainer/client/parameter_store.h"

namespace gradwire {

// One array of a tensor: its weights, or one of its optimizer's states.
struct Plane {
  uint32_t tensor = 0;
  // The number that v1::TensorPage gives it.
  uint32_t plane = 0;
  // Room for the whole tensor. To write zeros, it may be empty.
  absl::Span<float> values;
};

class WholeState {
 public:
  // Both must outlive it.
  WholeState(ParameterStore& store, const v1::Plan& plan) : store_(store), plan_(plan) {}

  // Sends every partition the same request. The responses are in order of partition.
  absl::StatusOr<std::vector<Response>> AskAll(const wire::Request& request) const;

  // Reads one block of a plane. Both return how many updates the tensor has had.
  absl::StatusOr<uint64_t> ReadBlock(const v1::Block& block, uint32_t plane, float* values) const;
  absl::StatusOr<uint64_t> ReadPlane(const Plane& plane) const;
  // Reads a tensor's merged gradient of the last step. Returns false if the pservers have not kept
  // it.
  absl::StatusOr<bool> ReadGradient(uint32_t tensor, absl::Span<float> values) const;
  // With a compression, a weight that is as it came keeps its exact value.
  absl::Status WritePlane(const Plane& plane, std::optional<uint64_t> updates) const;

  // Returns the counts by partition, and then by table.
  absl::StatusOr<std::vector<std::vector<v1::TableCount>>> CountRows() const;
  absl::StatusOr<OwnedRows> ScanRows(const RowScan& scan) const;
  // Reads up to `most` rows in their saved order, from the header's bucket and first id on. The
  // result stands for all those buckets.
  absl::StatusOr<RowPage> ReadTable(v1::RowPage next, uint64_t most = UINT64_MAX) const;
  // Replaces a table's rows. The ids may be in any order.
  absl::Status WriteTable(const TableContents& table) const;

 private:
  absl::StatusOr<Response> Ask(Request request) const;
  absl::StatusOr<std::vector<float>> Unrounded(const v1::Block& block,
                                               absl::Span<const float> edited) const;

  ParameterStore& store_;
  const v1::Plan& plan_;
};

}  // namespace gradwire
