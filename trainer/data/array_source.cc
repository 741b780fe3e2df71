#include "trainer/data/array_source.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "absl/strings/match.h"
#include "common/base/fingerprint.h"
#include "common/base/random.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

constexpr const char* kLabelArrays[] = {"label", "labels", "target", "targets", "y"};

// The entries of all the list inputs, row after row. Most inputs may be empty in most rows.
struct ListEntries {
  struct Entry {
    uint64_t id;
    float weight;
    uint32_t input;
  };

  void AddRow(const std::vector<std::vector<WeightedId>>& lists) {
    for (uint32_t input = 0; input < lists.size(); ++input) {
      for (const auto& [id, weight] : lists[input]) entries.push_back({id, weight, input});
    }
    starts.push_back(entries.size());
  }

  // Hashes each input's IdLists. Checkpoints hold the result, so it never changes.
  uint64_t Hash(uint64_t hash) const {
    // Here `ends` first holds the row of each entry.
    std::map<uint32_t, IdLists> lists;
    for (const uint32_t input : inputs) lists[input];
    for (size_t row = 0; row + 1 < starts.size(); ++row) {
      for (size_t i = starts[row]; i < starts[row + 1]; ++i) {
        IdLists& list = lists[entries[i].input];
        list.ids.push_back(entries[i].id);
        list.weights.push_back(entries[i].weight);
        list.ends.push_back(row);
      }
    }
    for (const auto& [input, list] : lists) {
      std::vector<uint32_t> ends(starts.size() - 1);
      for (const uint32_t row : list.ends) ++ends[row];
      std::partial_sum(ends.begin(), ends.end(), ends.begin());
      hash = Fingerprint(AsBytes(absl::MakeSpan(list.ids)), hash);
      hash = Fingerprint(AsBytes(absl::MakeSpan(list.weights)), hash);
      hash = Fingerprint(AsBytes(absl::MakeSpan(ends)), hash);
    }
    return hash;
  }

  // The inputs that are lists. If there is none, there are no rows either.
  std::vector<uint32_t> inputs;
  std::vector<Entry> entries;
  // Where each row's entries begin, and where the last one's end.
  std::vector<size_t> starts = {0};
};

struct ArraySource : DataSource {
  int64_t size() const override { return inputs[0].rows(); }

  std::optional<uint64_t> fingerprint() const override {
    uint64_t hash = labels ? labels->Hash(0) : 0;
    for (const Array& input : inputs) hash = input.Hash(hash);
    if (!weights.empty()) hash = Fingerprint(AsBytes(absl::MakeSpan(weights)), hash);
    return lists.Hash(hash);
  }

  absl::Status Read(int64_t row, Sample& sample) const override {
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs[i].ToFloats(row * sample.inputs[i].size(), sample.inputs[i]);
      inputs[i].ToIds(row * sample.ids[i].size(), sample.ids[i]);
    }
    if (!lists.inputs.empty()) {
      for (size_t i = lists.starts[row]; i < lists.starts[row + 1]; ++i) {
        const auto& [id, weight, input] = lists.entries[i];
        sample.lists[input].push_back({id, weight});
      }
    }
    if (!weights.empty()) sample.weight = weights[row];
    if (labels && sample.target.empty()) sample.label = labels->At(row);
    if (labels) labels->ToFloats(row * sample.target.size(), sample.target);
    return absl::OkStatus();
  }

  Arrays inputs;
  std::optional<Array> labels;
  ListEntries lists;
  // Empty unless the rows have weights.
  std::vector<float> weights;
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

}  // namespace

const Array* ArraySet::Labels(const std::string& name) const {
  for (const char* usual : kLabelArrays) {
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
  for (const Array& other : set.arrays) {
    const auto is_its_name = [&](const char* usual) {
      return absl::EqualsIgnoreCase(other.name, usual);
    };
    if (label_name.empty() && &other != labels && std::ranges::any_of(kLabelArrays, is_its_name) &&
        std::ranges::count(source->inputs, other.name, &Array::name) == 0) {
      return Invalid(set.origin, ": both '", labels->name, "' and '", other.name,
                     "' may be the labels; say which with --label_column");
    }
  }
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
  auto copy = std::make_shared<ArraySource>();
  const auto allocate = [&](bool ids, int64_t size) -> absl::StatusOr<Array> {
    GW_RETURN_IF_ERROR(ValidateShape({rows, size}));
    return Array::Allocate(ids ? Array::Type{'i', 8} : Array::Type{'f', 4}, {rows, size});
  };
  // It stands in for every list.
  GW_ASSIGN_OR_RETURN(const Array unused, Array::Allocate({'u', 1}, {rows}));
  std::vector<void*> inputs;
  for (const SampleSpec::Input& input : spec.inputs) {
    if (input.list) copy->lists.inputs.push_back(inputs.size());
    GW_ASSIGN_OR_RETURN(copy->inputs.emplace_back(),
                        input.list ? unused : allocate(input.ids, input.size()));
    inputs.push_back(copy->inputs.back().bytes());
  }
  GW_ASSIGN_OR_RETURN(const Array labels,
                      allocate(spec.label == SampleSpec::kClass, spec.label_size()));
  copy->labels = labels;
  SampleWriter writer(spec, inputs, labels.bytes(), {});
  for (int64_t i = 0; i < rows; ++i) {
    GW_RETURN_IF_ERROR(writer.Read(source, i * stride, i));
    if (!copy->lists.inputs.empty()) copy->lists.AddRow(writer.last_lists());
    if (spec.weighted) copy->weights.push_back(writer.last_weight());
  }
  return copy;
}

Source Concatenate(std::vector<Source> parts) {
  return parts.size() == 1 ? parts[0] : std::make_shared<Concatenation>(std::move(parts));
}

}  // namespace gradwire
