#pragma once

#include "absl/types/span.h"
#include "hwy/contrib/sort/vqsort.h"

namespace gradwire {

// Sorts uint64_t or hwy::uint128_t in rising order, several times as fast as std::sort.
template <typename Key>
void Sort(absl::Span<Key> keys) {
  thread_local const hwy::Sorter sorter;
  if (keys.size() > 1) sorter(keys.data(), keys.size(), hwy::SortAscending());
}

}  // namespace gradwire
