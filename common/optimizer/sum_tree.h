// The order in which the slices of a batch are added. Float addition is not associative, so only a
// fixed order gives the same bits however the slices are divided among trainers.
//
// The order is a binary tree. The root covers all slices, and each node's first half, which gets
// the odd one, is its left child. Six slices are added as ((0 + 1) + 2) + ((3 + 4) + 5).

#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "common/optimizer/rules.h"

namespace gradwire {

// The slices from `first` to before `first + count`.
struct SliceRun {
  uint32_t first = 0;
  uint32_t count = 0;

  uint32_t end() const { return first + count; }
  // The children of a node that has several slices.
  SliceRun left() const { return {first, (count + 1) / 2}; }
  SliceRun right() const { return {left().end(), count / 2}; }
};

// Returns the brackets of a sum of nodes below `root`, which are given by their first slices, in
// order. A node that is left out adds nothing. A root with no slices gives no brackets.
std::vector<Brackets> BracketsOf(SliceRun root, absl::Span<const uint32_t> first_slices);

double SumInBrackets(absl::Span<const double> terms, absl::Span<const Brackets> brackets);

}  // namespace gradwire
