#include "trainer/api/row_gradient.h"

#include <cmath>

#include "common/optimizer/kernels.h"
#include "common/rows/pooling.h"

namespace gradwire {

void RowGradient::Add(std::shared_ptr<IdList> ids, const float* rows, size_t stride) {
  id_count_ += ids->all().size();
  RawVector<uint32_t> joined_positions;
  if (const std::shared_ptr<IdList> first = std::exchange(only_list_, nullptr)) {
    joined_positions.resize(first->Distinct().size());
    joined_.emplace().Add(first->Distinct(), joined_positions.data());
  }
  if (joined_) {
    joined_positions.resize(ids->all().size());
    joined_->Add(ids->all(), joined_positions.data());
  } else {
    only_list_ = std::move(ids);
  }
  const absl::Span<const uint32_t> positions = joined_ ? joined_positions : only_list_->Positions();
  sightings_.resize(joined_ ? joined_->ids().size() : only_list_->Distinct().size());
  sums_.resize(sightings_.size() * width_);
  AddStridedRows(rows, stride, positions, width_, sums_.data());
  for (const uint32_t position : positions) ++sightings_[position];
}

void RowGradient::Scale(float factor) {
  for (float& value : sums_) value *= factor;
}

void RowGradient::SortJoined() {
  only_list_ = std::make_shared<IdList>(joined_->ids());
  joined_.reset();
  const absl::Span<const uint32_t> places = only_list_->Positions();
  const auto sums = std::exchange(sums_, std::vector<float>(sums_.size()));
  AddRows(sums.data(), 1, places, width_, sums_.data());
  const std::vector<uint32_t> sightings = sightings_;
  for (size_t i = 0; i < places.size(); ++i) sightings_[places[i]] = sightings[i];
}

Rows RowGradient::Merged(uint32_t table) {
  if (joined_) SortJoined();
  return only_list_ ? Rows{table, only_list_->Distinct(), sums_, sightings_} : Rows{table};
}

double RowGradient::Norm() const {
  return std::sqrt(SumOfSquares({{sums_.data(), 1}}, sums_.size()));
}

}  // namespace gradwire
