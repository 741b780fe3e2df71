#include "trainer/data/array_source.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "common/base/fingerprint.h"
#include "common/base/random.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

struct ArraySource : DataSource {
  int64_t size() const override { return inputs[0].rows(); }

  std::optional<uint64_t> fingerprint() const override {
    uint64_t hash = labels ? labels->Hash(0) : 0;
    for (const Array& input : inputs) hash = input.Hash(hash);
    for (const IdLists& list : lists) {
      if (list.ends.empty()) continue;
      hash = Fingerprint(AsBytes(absl::MakeSpan(list.ids)), hash);
      hash = Fingerprint(AsBytes(absl::MakeSpan(list.weights)), hash);
      hash = Fingerprint(AsBytes(absl::MakeSpan(list.ends)), hash);
    }
    return hash;
  }

  absl::Status Read(int64_t row, Sample& sample) const override {
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs[i].ToFloats(row * sample.inputs[i].size(), sample.inputs[i]);
      inputs[i].ToIds(row * sample.ids[i].size(), sample.ids[i]);
    }
    for (size_t i = 0; i < lists.size(); ++i) {
      const IdLists& list = lists[i];
      if (list.ends.empty()) continue;
      for (size_t j = row == 0 ? 0 : list.ends[row - 1]; j < list.ends[row]; ++j) {
        sample.lists[i].push_back({list.ids[j], list.weights[j]});
      }
    }
    if (labels && sample.target.empty()) sample.label = labels->At(row);
    if (labels) labels->ToFloats(row * sample.target.size(), sample.target);
    return absl::OkStatus();
  }

  Arrays inputs;
  std::optional<Array> labels;
  // None, or one for each input.
  std::vector<IdLists> lists;
};

class Concatenation : public DataSource {
 public:
  explicit Concatenation(std::vector<Source> parts) : parts_(std::move(parts)) {
    for (const Source& part : parts_) firsts_.push_back(firsts_.back() + part->size());
  }

  int64_t size() const override { return firsts_.back(); }

  std::optional<uint64_t> fingerprint() const override {
    uint64_t hash = 0;
    for (const Source& part : parts_) hash = RandomAt(hash, part->fingerprint().value_or(0));
    return hash;
  }

  absl::Status Read(int64_t row, Sample& sample) const override {
    const size_t part = std::upper_bound(firsts_.begin(), firsts_.end(), row) - firsts_.begin() - 1;
    return parts_[part]->Read(row - firsts_[part], sample);
  }

 private:
  const std::vector<Source> parts_;
  std::vector<int64_t> firsts_ = {0};
};

class ScaledPixels : public DataSource {
 public:
  ScaledPixels(Source source, std::vector<size_t> inputs)
      : source_(std::move(source)), inputs_(std::move(inputs)) {}

  int64_t size() const override { return source_->size(); }
  int64_t window() const override { return source_->window(); }
  std::optional<uint64_t> fingerprint() const override { return source_->fingerprint(); }

  absl::Status Read(int64_t row, Sample& sample) const override {
    GW_RETURN_IF_ERROR(source_->Read(row, sample));
    for (const size_t input : inputs_) {
      for (float& value : sample.inputs[input]) value /= 255;
    }
    return absl::OkStatus();
  }

 private:
  const Source source_;
  const std::vector<size_t> inputs_;
};

// Axes of size 1 do not matter, and either side may be flat.
bool Fits(Shape sample, Shape input) {
  std::erase(sample, 1);
  std::erase(input, 1);
  return sample == input ||
         ((sample.size() == 1 || input.size() == 1) && ElementCount(sample) == ElementCount(input));
}

template <typename Check>
absl::Status CheckValues(const Array& array, Check check) {
  const int64_t count = ElementCount(array.shape);
  for (int64_t i = 0; i < count; ++i) {
    if (const absl::Status status = check(array.At(i)); !status.ok()) {
      return Annotate(status, absl::StrCat(array.origin, ": row ", i / array.row_size()));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckRows(const Array& array, const Array& first) {
  if (array.rows() == first.rows()) return absl::OkStatus();
  return Invalid(array.origin, ": it has ", Count(array.rows(), "row"), ", but ", first.origin,
                 " has ", first.rows());
}

absl::Status Missing(const ArraySet& set, const std::string& what) {
  std::vector<std::string> names;
  for (const Array& array : set.arrays) names.push_back(array.name);
  std::string text = absl::StrCat(set.origin, ": it has no array for ", what);
  if (!names.empty()) absl::StrAppend(&text, ", only ", ListSome(names));
  for (const std::string& remark : set.remarks) absl::StrAppend(&text, "; ", remark);
  return Invalid(text);
}

absl::StatusOr<ArraySource> CopyRows(const DataSource& source, const SampleSpec& spec, int64_t rows,
                                     int64_t stride) {
  ArraySource copy;
  const auto allocate = [&](bool ids, int64_t size) -> absl::StatusOr<Array> {
    GW_RETURN_IF_ERROR(ValidateShape({rows, size}));
    return Array::Allocate(ids ? Array::Type{'i', 8} : Array::Type{'f', 4}, {rows, size});
  };
  std::vector<void*> inputs;
  for (const SampleSpec::Input& input : spec.inputs) {
    GW_ASSIGN_OR_RETURN(copy.inputs.emplace_back(), input.list ? Array::Allocate({'u', 1}, {rows})
                                                               : allocate(input.ids, input.size()));
    inputs.push_back(copy.inputs.back().bytes());
  }
  GW_ASSIGN_OR_RETURN(const Array labels,
                      allocate(spec.label == SampleSpec::kClass, spec.label_size()));
  copy.labels = labels;
  copy.lists.resize(inputs.size());
  SampleWriter writer(spec, inputs, labels.bytes(), absl::MakeSpan(copy.lists));
  for (int64_t i = 0; i < rows; ++i) GW_RETURN_IF_ERROR(writer.Read(source, i * stride, i));
  return copy;
}

}  // namespace

const Array* ArraySet::Labels(const std::string& name) const {
  for (const char* usual : {"label", "labels", "target", "targets", "y"}) {
    for (const Array& array : arrays) {
      if (name.empty() ? absl::EqualsIgnoreCase(array.name, usual) : array.name == name) {
        return &array;
      }
    }
  }
  return nullptr;
}

absl::StatusOr<Array> ArraySet::Input(const std::string& name, bool only,
                                      const Array* labels) const {
  for (const Array& array : arrays) {
    if (array.name == name && &array != labels) return array;
  }
  if (only && arrays.size() == (labels == nullptr ? 1 : 2)) return arrays[&arrays[0] == labels];
  return Missing(*this, "the model's input '" + Printable(name) + "'");
}

absl::StatusOr<Source> BindArrays(const ArraySet& set, const SampleSpec& spec,
                                  const std::string& label_name) {
  const Array* labels = set.Labels(label_name);
  if (labels == nullptr && spec.labelled) {
    return Missing(set, label_name.empty() ? "the labels ('label', or what --label_column names)"
                                           : "--label_column=" + label_name);
  }
  auto source = std::make_shared<ArraySource>();
  for (const SampleSpec::Input& input : spec.inputs) {
    GW_ASSIGN_OR_RETURN(Array array, set.Input(input.name, spec.inputs.size() == 1, labels));
    const Shape sample(array.shape.begin() + 1, array.shape.end());
    if (!Fits(sample, input.shape)) {
      return Invalid(array.origin, ": its samples have the shape ", FormatShape(sample),
                     ", but the model takes ", FormatShape(input.shape));
    }
    if (array.type.kind == 'f') {
      GW_RETURN_IF_ERROR(
          CheckValues(array, input.ids ? SampleSpec::CheckId : SampleSpec::CheckFloat));
    }
    source->inputs.push_back(std::move(array));
    GW_RETURN_IF_ERROR(CheckRows(source->inputs.back(), source->inputs[0]));
  }
  if (!spec.labelled) return source;
  GW_RETURN_IF_ERROR(CheckRows(*labels, source->inputs[0]));
  if (labels->row_size() != spec.label_size()) {
    return Invalid(labels->origin, ": its shape is ", FormatShape(labels->shape),
                   ", but the loss takes ",
                   spec.label == SampleSpec::kClass ? "one class" : Count(spec.outputs, "number"),
                   " for each row");
  }
  GW_RETURN_IF_ERROR(CheckValues(*labels, [&](double value) { return spec.CheckLabel(value); }));
  source->labels.emplace(*labels).pixels = false;
  return source;
}

absl::StatusOr<Source> Materialize(const DataSource& source, const SampleSpec& spec, int64_t rows,
                                   int64_t stride) {
  GW_ASSIGN_OR_RETURN(ArraySource copy, CopyRows(source, spec, rows, stride));
  return std::make_shared<ArraySource>(std::move(copy));
}

Source Concatenate(std::vector<Source> parts) {
  return parts.size() == 1 ? parts[0] : std::make_shared<Concatenation>(std::move(parts));
}

absl::StatusOr<Source> ScalePixels(Source source, const SampleSpec& spec) {
  constexpr int64_t kRows = 32;
  std::vector<size_t> scaled;
  for (size_t input = 0; input < spec.inputs.size(); ++input) {
    if (!spec.inputs[input].pixels) continue;
    GW_ASSIGN_OR_RETURN(const ArraySource first,
                        CopyRows(*source, spec, std::min(kRows, source->window()), 1));
    const Array& array = first.inputs[input];
    const absl::Span<const float> values(array.memory.get(), ElementCount(array.shape));
    const auto is_byte = [](float v) { return v >= 0 && v <= 255 && v == std::floor(v); };
    if (std::all_of(values.begin(), values.end(), is_byte) &&
        *std::max_element(values.begin(), values.end()) > 1) {
      scaled.push_back(input);
    }
  }
  if (scaled.empty()) return source;
  return std::make_shared<ScaledPixels>(std::move(source), std::move(scaled));
}

}  // namespace gradwire
