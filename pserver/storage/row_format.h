#pragma once

#include <cstring>

#include "common/optimizer/kernels.h"
#include "proto/plan.pb.h"
#include "proto/state.pb.h"

namespace gradwire {

// How one table's rows lie in memory: the values in the table's RowType, and then the optimizer's
// state in float32. Values go in and come out as float32, so no other code knows their type. Sizes
// are in floats. Thread-safe.
class RowFormat {
 public:
  // `spec` is valid.
  explicit RowFormat(const v1::TableSpec& spec);

  // The room that a row's values take, and that of the whole row.
  size_t value_size() const { return value_size_; }
  size_t size() const { return value_size_ + state_size_; }

  // Copies one row's float32 values. A call to the library would cost more than a short row does.
  void CopyValues(const float* from, float* to) const {
    if (width_ == 16) {
      std::memcpy(to, from, 16 * sizeof(float));
    } else if (width_ == 1) {
      *to = *from;
    } else {
      std::memcpy(to, from, width_ * sizeof(float));
    }
  }
  void ReadValues(const float* row, float* values) const {
    if (is_bf16_) return Widen(row, values);
    CopyValues(row, values);
  }
  // Rounds the values to the nearest that the row can hold.
  void WriteValues(const float* values, float* row) const {
    if (is_bf16_) return Narrow(values, row);
    CopyValues(values, row);
  }
  // Makes the values what ReadValues would give after WriteValues.
  void Round(absl::Span<float> values) const;

  // These two copy between a row and a page's record, which has the parts that `header` says.
  void ToPage(const v1::RowPage& header, const float* row, float* record) const;
  void FromPage(const v1::RowPage& header, const float* record, float* row) const;
  // Whether such a record has just the bytes of its row.
  bool IsLikePage(const v1::RowPage& header) const {
    return !is_bf16_ && header.weights() && header.training();
  }

  struct RowUpdate {
    const UpdateRule& rule;
    // Counts the table's updates from 1.
    uint64_t number;
    // These three have an entry for each row. A null row is skipped.
    WeightedGradient gradient;
    absl::Span<const uint64_t> ids;
    absl::Span<float* const> rows;
  };
  // Computes in float32, and rounds bf16 values stochastically, as RowType in proto/plan.proto
  // says. Returns false if a new value or state is NaN or infinite.
  bool Update(const RowUpdate& update) const;

 private:
  void Widen(const float* row, float* values) const;
  void Narrow(const float* values, float* row) const;
  bool UpdateBf16(const RowUpdate& update) const;

  const size_t width_;
  const bool is_bf16_;
  const size_t value_size_;
  const size_t state_size_;
  const uint64_t rounding_key_;
};

}  // namespace gradwire
