#pragma once

#include <vector>

#include "common/optimizer/sum_tree.h"
#include "common/rows/id_set.h"
#include "common/rows/row_threads.h"
#include "common/rows/rows.h"

namespace gradwire {

// One term of a sum of sparse gradients.
struct RowTerm {
  Rows rows;
  float weight = 1;
  Brackets brackets;
};

// The distinct ids of several lists of one table's rows, and the sum of those rows. Within a bucket
// the ids keep the order in which they first came. So a union of unions has the order of the union
// of all their lists, and a norm that is summed in that order has the same bits.
//
// Its memory is kept from one step to the next.
class RowUnion {
 public:
  // Only the terms' ids are read. Those of each term are distinct.
  void Unite(absl::Span<const RowTerm> terms);
  void SortByBucket();

  absl::Span<const uint64_t> ids() const { return ids_.ids(); }
  // Where a term's ids are among `ids()`.
  absl::Span<const uint32_t> PositionsOf(size_t term) const { return Positions(term, term + 1); }

  // Adds up the terms that were united, within their brackets, and their sightings if they are
  // `counted`.
  void Sum(absl::Span<const RowTerm> terms, size_t width, bool counted, RowThreads threads,
           OwnedRows& sum);

 private:
  absl::Span<const uint32_t> Positions(size_t first_term, size_t end_term) const {
    return {positions_.data() + starts_[first_term], starts_[end_term] - starts_[first_term]};
  }

  IdSet ids_;
  // The positions of all terms' ids, and where each term's begin.
  std::vector<uint32_t> positions_;
  std::vector<size_t> starts_;
  // The sums within the brackets that are open. They are all zeros between two calls.
  std::vector<std::vector<float>> inner_;
};

}  // namespace gradwire
