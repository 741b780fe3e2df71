#include "trainer/data/sample_spec.h"

#include <cfloat>
#include <cmath>

namespace gradwire {

absl::Status SampleSpec::CheckLabel(double value) const {
  if (label == kClass && !(value >= 0 && value < outputs && value == std::floor(value))) {
    return Invalid("label ", value, " is out of range: the model's classes are 0 to ", outputs - 1);
  }
  if (label == kProbabilities && !(value >= 0 && value <= 1)) {
    return Invalid("label ", value, " is out of range: bce_with_logits takes labels from 0 to 1");
  }
  return CheckFloat(value);
}

absl::Status SampleSpec::CheckFloat(double value) {
  if (std::abs(value) <= FLT_MAX) return absl::OkStatus();
  return Invalid(value, " is not a finite float32");
}

absl::Status SampleSpec::CheckId(double value) {
  if (std::abs(value) < 0x1p63 && value == std::floor(value)) return absl::OkStatus();
  return Invalid(value, " is not an id, which is a whole number");
}

SampleWriter::SampleWriter(const SampleSpec& spec, std::vector<void*> inputs, void* labels)
    : spec_(spec),
      inputs_(std::move(inputs)),
      labels_(labels),
      floats_(inputs_.size()),
      ids_(inputs_.size()) {}

absl::Status SampleWriter::Read(const DataSource& source, int64_t row, int64_t index) {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const size_t size = spec_.inputs[i].size();
    if (spec_.inputs[i].ids) {
      ids_[i] = {static_cast<int64_t*>(inputs_[i]) + index * size, size};
    } else {
      floats_[i] = {static_cast<float*>(inputs_[i]) + index * size, size};
    }
  }
  Sample sample{floats_, ids_};
  if (spec_.label != SampleSpec::kClass) {
    sample.target = {static_cast<float*>(labels_) + index * spec_.outputs, size_t(spec_.outputs)};
  }
  GW_RETURN_IF_ERROR(source.Read(row, sample));
  if (!spec_.labelled) return absl::OkStatus();
  for (const float value : sample.target) GW_RETURN_IF_ERROR(spec_.CheckLabel(value));
  if (spec_.label != SampleSpec::kClass) return absl::OkStatus();
  static_cast<int64_t*>(labels_)[index] = sample.label;
  return spec_.CheckLabel(sample.label);
}

}  // namespace gradwire
