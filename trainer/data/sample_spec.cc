#include "trainer/data/sample_spec.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "absl/strings/numbers.h"

namespace gradwire {

SampleSpec::Input SampleSpec::Input::Of(const v1::Input& input) {
  return {.name = input.name(),
          .shape = {input.shape().begin(), input.shape().end()},
          .ids = input.ids(),
          .pixels = input.pixels(),
          .vocabulary = {input.vocabulary().begin(), input.vocabulary().end()},
          .list = input.list(),
          .transform = input.transform(),
          .mean = input.mean(),
          .deviation = input.deviation(),
          .separators = input.separators(),
          .extension = input.extension()};
}

v1::Input SampleSpec::Input::ToProto() const {
  v1::Input input;
  input.set_name(name);
  input.mutable_shape()->Add(shape.begin(), shape.end());
  input.set_ids(ids);
  input.set_pixels(pixels);
  input.mutable_vocabulary()->Assign(vocabulary.begin(), vocabulary.end());
  input.set_list(list);
  input.set_transform(transform);
  input.set_mean(mean);
  input.set_deviation(deviation);
  input.set_separators(separators);
  input.set_extension(extension);
  return input;
}

std::optional<int64_t> SampleSpec::Input::ParseId(absl::string_view text) const {
  if (uint64_t id = 0; any_id && absl::SimpleAtoi(text, &id)) return static_cast<int64_t>(id);
  if (int64_t id = 0; absl::SimpleAtoi(text, &id)) return id;
  return std::nullopt;
}

const SampleSpec::Input* SampleSpec::FirstList() const {
  const auto found = std::find_if(inputs.begin(), inputs.end(), [](auto& i) { return i.list; });
  return found == inputs.end() ? nullptr : &*found;
}

absl::Status SampleSpec::CheckLabel(double value) const {
  if (label == kClass && !(value >= 0 && value < outputs && value == std::floor(value))) {
    return Invalid("label ", value, " is out of range: the model's classes are 0 to ", outputs - 1);
  }
  if (label == kProbabilities && !(value >= 0 && value <= 1)) {
    return Invalid("label ", value, " is out of range: bce_with_logits takes labels from 0 to 1");
  }
  return CheckFloat(value);
}

absl::Status SampleSpec::PutLabel(double value, Sample& sample) const {
  GW_RETURN_IF_ERROR(CheckLabel(value));
  if (label == kClass) {
    sample.label = value;
  } else {
    sample.target[0] = value;
  }
  return absl::OkStatus();
}

double SampleSpec::MinusOneAsZero(double value) const {
  const bool binary = label == kProbabilities || (label == kClass && outputs == 2);
  return binary && value == -1 ? 0 : value;
}

absl::Status SampleSpec::CheckFloat(double value) {
  if (std::abs(value) <= FLT_MAX) return absl::OkStatus();
  return Invalid(value, " is not a finite float32");
}

absl::Status SampleSpec::CheckId(double value) {
  if (std::isfinite(value) && std::abs(value) >= 0x1p53) {
    return Invalid(value,
                   " is too large for an id that is not written as an integer, or that picks from "
                   "a dense embedding");
  }
  if (std::isfinite(value) && value == std::floor(value)) return absl::OkStatus();
  return Invalid(value, " is not an id, which is a whole number");
}

SampleWriter::SampleWriter(const SampleSpec& spec, std::vector<void*> inputs, void* labels,
                           absl::Span<IdLists> lists)
    : spec_(spec),
      inputs_(std::move(inputs)),
      labels_(labels),
      lists_(lists),
      own_lists_(inputs_.size()),
      floats_(inputs_.size()),
      ids_(inputs_.size()) {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (spec_.inputs[i].list) {
      list_inputs_.push_back(i);
    } else {
      array_inputs_.emplace_back(i, spec_.inputs[i].size());
    }
  }
  for (IdLists& list : lists_) {
    list.ids.clear();
    list.weights.clear();
    list.ends.clear();
  }
}

absl::Status SampleWriter::AppendLists() {
  if (lists_.empty()) return absl::OkStatus();
  for (const size_t i : list_inputs_) {
    for (const auto& [id, weight] : own_lists_[i]) {
      if (!std::isfinite(weight)) return Invalid("id ", id, " has the weight ", weight);
      lists_[i].ids.push_back(id);
      lists_[i].weights.push_back(weight);
    }
    if (lists_[i].ids.size() > INT32_MAX) return Exhausted("there are over 2^31 ids in memory");
    lists_[i].ends.push_back(lists_[i].ids.size());
  }
  return absl::OkStatus();
}

absl::Status SampleWriter::Read(const DataSource& source, int64_t row, int64_t index) {
  for (const size_t i : list_inputs_) own_lists_[i].clear();
  for (const auto& [i, size] : array_inputs_) {
    if (spec_.inputs[i].ids) {
      ids_[i] = {static_cast<int64_t*>(inputs_[i]) + index * size, size};
    } else {
      floats_[i] = {static_cast<float*>(inputs_[i]) + index * size, size};
    }
  }
  Sample sample{.inputs = floats_, .ids = ids_, .lists = absl::MakeSpan(own_lists_)};
  if (spec_.label != SampleSpec::kClass) {
    sample.target = {static_cast<float*>(labels_) + index * spec_.outputs, size_t(spec_.outputs)};
  }
  GW_RETURN_IF_ERROR(source.Read(row, sample));
  GW_RETURN_IF_ERROR(AppendLists());
  weight_ = sample.weight;
  if (!spec_.labelled) return absl::OkStatus();
  for (const float value : sample.target) GW_RETURN_IF_ERROR(spec_.CheckLabel(value));
  if (spec_.label != SampleSpec::kClass) return absl::OkStatus();
  static_cast<int64_t*>(labels_)[index] = sample.label;
  return spec_.CheckLabel(sample.label);
}

RowReader::RowReader(const SampleSpec& spec)
    : spec_(spec),
      memory_(Allocate()),
      writer_(spec, {memory_.begin(), memory_.end() - 1}, memory_.back(), {}) {}

std::vector<void*> RowReader::Allocate() {
  std::vector<void*> memory;
  const auto add = [&](bool ids, int64_t size) {
    floats_.emplace_back(ids ? 0 : size);
    ids_.emplace_back(ids ? size : 0);
    memory.push_back(ids ? static_cast<void*>(ids_.back().data()) : floats_.back().data());
  };
  for (const SampleSpec::Input& input : spec_.inputs) add(input.ids, input.size());
  add(spec_.label == SampleSpec::kClass, spec_.label_size());
  return memory;
}

absl::Span<const float> RowReader::floats(size_t input) const { return floats_[input]; }

double RowReader::label() const {
  return spec_.label == SampleSpec::kClass ? double(ids_.back()[0]) : floats_.back()[0];
}

}  // namespace gradwire
