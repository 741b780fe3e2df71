#pragma once

#include <memory>
#include <vector>

#include "common/rows/rows.h"
#include "trainer/api/id_list.h"

namespace gradwire {

// One table's gradient in one step: a row for each id of each lookup. The rows of an id are added
// up in the order in which they came, and only after any scaling. It is for one thread at a time.
class RowGradient {
 public:
  explicit RowGradient(size_t width) : width_(width) {}

  // Copies a row for each id. The rows begin `stride` floats apart.
  void Add(std::shared_ptr<IdList> ids, const float* rows, size_t stride);
  void Scale(float factor);

  size_t width() const { return width_; }
  size_t id_count() const { return rows_.size() / width_; }
  // The ids as they were added, and a row for each.
  absl::Span<const uint64_t> Ids() { return JoinedIds().all(); }
  absl::Span<const float> rows() const { return rows_; }

  // The sum for each distinct id, and how often it occurred. It is valid until the next change.
  Rows Merged(uint32_t table);
  // The Euclidean norm of those sums.
  double Norm();

 private:
  IdList& JoinedIds();
  void SumOnce();

  const size_t width_;
  std::vector<std::shared_ptr<IdList>> lists_;
  RawVector<float> rows_;
  // Whether `sums_` and `sightings_` are those of `rows_`.
  bool is_summed_ = false;
  std::vector<float> sums_;
  std::vector<uint32_t> sightings_;
};

}  // namespace gradwire
