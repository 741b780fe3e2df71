#include "common/optimizer/sum_tree.h"

#include <algorithm>

namespace gradwire {
namespace {

void AddBrackets(SliceRun node, absl::Span<const uint32_t> terms, Brackets* brackets) {
  if (terms.size() < 3 || node.count < 2) return;
  const size_t left = std::ranges::lower_bound(terms, node.right().first) - terms.begin();
  AddBrackets(node.left(), terms.first(left), brackets);
  AddBrackets(node.right(), terms.subspan(left), brackets + left);
  if (left == 0 || terms.size() - left < 2) return;
  brackets[left].opens = true;
  ++brackets[terms.size() - 1].closes;
}

}  // namespace

std::vector<Brackets> BracketsOf(SliceRun root, absl::Span<const uint32_t> first_slices) {
  std::vector<Brackets> brackets(first_slices.size());
  AddBrackets(root, first_slices, brackets.data());
  return brackets;
}

double SumInBrackets(absl::Span<const double> terms, absl::Span<const Brackets> brackets) {
  double sums[kMaxOpenBrackets + 1] = {};
  int depth = 0;
  for (size_t i = 0; i < terms.size(); ++i) {
    if (brackets[i].opens) sums[++depth] = 0;
    sums[depth] += terms[i];
    for (int closed = 0; closed < brackets[i].closes; ++closed, --depth)
      sums[depth - 1] += sums[depth];
  }
  return sums[0];
}

}  // namespace gradwire
