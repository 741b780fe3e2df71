#include "trainer/data/label_evidence.h"

#include <algorithm>
#include <cmath>

namespace gradwire {
namespace {

constexpr size_t kMaxCounted = 16;

}  // namespace

void LabelEvidence::Add(int64_t column, double value) {
  Column& seen = columns_[column];
  if (seen.distinct.size() <= kMaxCounted && std::ranges::count(seen.distinct, value) == 0)
    seen.distinct.push_back(value);
  seen.whole &= value == std::floor(value);
  seen.valid = seen.valid && spec_.CheckLabel(value).ok();
}

std::optional<int64_t> LabelEvidence::FindRival() const {
  const Column& label = columns_[roles_.labels.back()];
  const int64_t first = std::ranges::min(roles_.values);
  if (spec_.label == SampleSpec::kNumbers) {
    // Any column could be a label here, so only one that stands apart counts.
    const auto is_whole = [&](int64_t column) { return columns_[column].whole; };
    const bool stands_apart = is_whole(first) && !label.whole && !spec_.inputs[0].ids &&
                              roles_.values.size() > 2 &&
                              std::ranges::count_if(roles_.values, is_whole) == 1;
    if (columns_[first].varies() && (stands_apart || !label.varies())) return first;
    return std::nullopt;
  }
  const size_t classes = spec_.label == SampleSpec::kClass ? spec_.outputs : 2;
  // With no header, a label comes first or last.
  const bool anywhere = !label.varies() || (!roles_.names.empty() && !spec_.inputs[0].pixels);
  for (const int64_t column : roles_.values) {
    const Column& seen = columns_[column];
    // Classes may also be written as 1 and 2, or as -1 and 1.
    const bool fits = seen.valid || (classes <= kMaxCounted && seen.distinct.size() == classes);
    if ((anywhere || column == first) && seen.varies() && seen.whole && fits) return column;
  }
  return std::nullopt;
}

absl::Status LabelEvidence::Check() const {
  if (roles_.basis == ColumnRoles::kName || roles_.labels.empty()) return absl::OkStatus();
  const int64_t label = roles_.labels.back();
  if (!spec_.labelled && columns_[label].varies() && !columns_[label].valid) {
    return Invalid(roles_.Describe(label), " should be the label, but holds other values; say ",
                   "what the model does not take with --ignore_columns or --label_column");
  }
  const std::optional<int64_t> rival =
      roles_.basis == ColumnRoles::kGuess ? FindRival() : std::nullopt;
  if (!rival) return absl::OkStatus();
  return Invalid("the label may be the last column or ", roles_.Describe(*rival),
                 "; say which, as with --label_column=-1 or --label_column=", *rival);
}

}  // namespace gradwire
