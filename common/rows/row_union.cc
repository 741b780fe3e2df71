#include "common/rows/row_union.h"

#include <algorithm>

#include "common/rows/pooling.h"

namespace gradwire {
namespace {

// Adds the rows of `from` at these positions to those of `to`, and leaves zeros in their place. So
// a position may be repeated.
void MoveRows(absl::Span<const uint32_t> positions, size_t width, float* __restrict from,
              float* __restrict to) {
  for (const size_t position : positions) {
    for (size_t i = position * width; i < (position + 1) * width; ++i) {
      to[i] += from[i];
      from[i] = 0;
    }
  }
}

}  // namespace

void RowUnion::Unite(absl::Span<const RowTerm> terms) {
  ids_.Clear();
  starts_ = {0};
  for (const RowTerm& term : terms) starts_.push_back(starts_.back() + term.rows.ids.size());
  positions_.resize(starts_.back());
  for (size_t i = 0; i < terms.size(); ++i)
    ids_.Add(terms[i].rows.ids, positions_.data() + starts_[i]);
}

void RowUnion::SortByBucket() {
  ids_.SortByBucket();
  ids_.Renumber(absl::MakeSpan(positions_));
}

void RowUnion::Sum(absl::Span<const RowTerm> terms, size_t width, bool counted, RowThreads threads,
                   OwnedRows& sum) {
  sum.ids.assign(ids().begin(), ids().end());
  sum.values.assign(sum.ids.size() * width, 0);
  sum.sightings.assign(counted ? sum.ids.size() : 0, 0);
  // The terms that have opened the brackets that are open.
  std::vector<size_t> openers;
  const auto innermost = [&] {
    return openers.empty() ? sum.values.data() : inner_[openers.size() - 1].data();
  };
  for (size_t i = 0; i < terms.size(); ++i) {
    const RowTerm& term = terms[i];
    if (term.brackets.opens) {
      openers.push_back(i);
      inner_.resize(std::max(inner_.size(), openers.size()));
      std::vector<float>& zeros = inner_[openers.size() - 1];
      zeros.resize(std::max(zeros.size(), sum.values.size()));
    }
    const absl::Span<const uint32_t> positions = PositionsOf(i);
    // A term's ids are distinct, so its ranges add to different rows.
    threads.ForRanges(positions.size(), [&](size_t first, size_t count) {
      AddRows(term.rows.values.data() + first * width, term.weight, positions.subspan(first, count),
              width, innermost());
    });
    for (int closed = 0; closed < term.brackets.closes; ++closed) {
      float* const inner = innermost();
      const size_t opener = openers.back();
      openers.pop_back();
      MoveRows(Positions(opener, i + 1), width, inner, innermost());
    }
    for (size_t j = 0; counted && j < positions.size(); ++j) {
      uint32_t& count = sum.sightings[positions[j]];
      count += std::min(term.rows.sightings[j], UINT32_MAX - count);
    }
  }
}

}  // namespace gradwire
