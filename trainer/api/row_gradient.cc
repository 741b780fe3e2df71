#include "trainer/api/row_gradient.h"

#include <cmath>

#include "common/optimizer/kernels.h"
#include "common/rows/pooling.h"

namespace gradwire {

void RowGradient::Add(std::shared_ptr<IdList> ids, const float* rows, size_t stride) {
  const size_t count = ids->all().size(), first = rows_.size();
  rows_.resize(first + count * width_);
  float* const to = rows_.data() + first;
  if (stride == width_) {
    std::copy_n(rows, count * width_, to);
  } else {
    // The processor does not foresee reads that lie far apart.
    constexpr size_t kAhead = 16;
    for (size_t i = 0; i < count; ++i) {
      if (i + kAhead < count) __builtin_prefetch(rows + (i + kAhead) * stride);
      std::copy_n(rows + i * stride, width_, to + i * width_);
    }
  }
  lists_.push_back(std::move(ids));
  is_summed_ = false;
}

void RowGradient::Scale(float factor) {
  for (float& value : rows_) value *= factor;
  is_summed_ = false;
}

IdList& RowGradient::JoinedIds() {
  if (lists_.size() != 1) {
    std::vector<uint64_t> ids;
    for (const auto& list : lists_) ids.insert(ids.end(), list->all().begin(), list->all().end());
    lists_ = {std::make_shared<IdList>(ids)};
  }
  return *lists_[0];
}

void RowGradient::SumOnce() {
  if (is_summed_) return;
  IdList& ids = JoinedIds();
  sums_.assign(ids.Distinct().size() * width_, 0);
  AddRows(rows_.data(), 1, ids.Positions(), width_, sums_.data());
  sightings_.assign(ids.Distinct().size(), 0);
  for (const uint32_t position : ids.Positions()) ++sightings_[position];
  is_summed_ = true;
}

Rows RowGradient::Merged(uint32_t table) {
  SumOnce();
  return {table, JoinedIds().Distinct(), sums_, sightings_};
}

double RowGradient::Norm() {
  SumOnce();
  return std::sqrt(SumOfSquares({{sums_.data(), 1}}, sums_.size()));
}

}  // namespace gradwire
