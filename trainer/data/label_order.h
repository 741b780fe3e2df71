#pragma once

#include <cstdint>
#include <vector>

namespace gradwire {

struct RowLabel {
  int64_t row = 0;
  double label = 0;
};

// Whether a row's window says so much about its label that training window by window would learn
// one part of the data after another. `sample` is a random one of all `rows`. Labels that are not
// `classes` are numbers, of which near ones count as alike.
bool IsSortedByLabel(std::vector<RowLabel> sample, bool classes, int64_t rows, int64_t window);

}  // namespace gradwire
