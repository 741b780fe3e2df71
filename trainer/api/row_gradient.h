#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/rows/id_set.h"
#include "common/rows/rows.h"
#include "trainer/api/id_list.h"

namespace gradwire {

// One table's gradient in one step: for each distinct id, the sum of its rows in the order in which
// they came. It is for one thread at a time.
class RowGradient {
 public:
  explicit RowGradient(size_t width) : width_(width) {}

  // Adds a row for each id. The rows begin `stride` floats apart.
  void Add(std::shared_ptr<IdList> ids, const float* rows, size_t stride);
  void Scale(float factor);

  size_t width() const { return width_; }
  // How many ids have been added, with repeats.
  size_t id_count() const { return id_count_; }

  // The sum for each distinct id, and how often it occurred. It is valid until the next change.
  Rows Merged(uint32_t table);
  // The Euclidean norm of those sums.
  double Norm() const;

 private:
  // Puts the sums of several lists in order of bucket, which makes them those of one list again.
  void SortJoined();

  const size_t width_;
  size_t id_count_ = 0;
  // The sums are those of this list's distinct ids, until a second list comes. From then on they
  // are those of the ids in `joined_`.
  std::shared_ptr<IdList> only_list_;
  std::optional<IdSet> joined_;
  std::vector<float> sums_;
  std::vector<uint32_t> sightings_;
};

}  // namespace gradwire
