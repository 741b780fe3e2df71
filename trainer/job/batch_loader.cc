#include "trainer/job/batch_loader.h"

#include <algorithm>

#include "common/base/fingerprint.h"

namespace gradwire {

SampleSpec SampleSpecOf(const Graph& graph) {
  SampleSpec spec{.classes = graph.values[graph.output].shape[1]};
  for (int i = 0; i < graph.input_count; ++i) {
    spec.inputs.emplace_back(graph.values[i].shape.begin() + 1, graph.values[i].shape.end());
  }
  return spec;
}

BatchLoader::BatchLoader(Executor& executor)
    : executor_(executor), spec_(SampleSpecOf(executor.graph())), inputs_(spec_.inputs.size()) {}

absl::StatusOr<absl::Span<const int64_t>> BatchLoader::Load(
    const DataSource& data, int64_t count, const std::function<int64_t(int64_t)>& row_of) {
  labels_.clear();
  for (int64_t i = 0; i < count; ++i) {
    for (size_t input = 0; input < inputs_.size(); ++input) {
      const size_t size = ElementCount(spec_.inputs[input]);
      inputs_[input] = executor_.input(input).subspan(i * size, size);
    }
    const int64_t row = row_of(i);
    Sample sample{inputs_};
    if (const absl::Status status = data.Read(row, sample); !status.ok()) {
      return Annotate(status, absl::StrCat("row ", row));
    }
    if (sample.label < 0 || sample.label >= spec_.classes) {
      return LabelOutOfRange(row, sample.label, spec_.classes);
    }
    labels_.push_back(sample.label);
  }
  return labels_;
}

absl::StatusOr<uint64_t> BatchLoader::FingerprintOf(const DataSource& data) {
  if (const std::optional<uint64_t> own = data.fingerprint()) return *own;
  const int64_t count = std::min<int64_t>(64, data.size());
  uint64_t hash = data.size();
  for (int64_t i = 0; i < count; ++i) {
    GW_ASSIGN_OR_RETURN(const auto label,
                        Load(data, 1, [&](int64_t) { return data.size() / count * i; }));
    hash = Fingerprint(AsBytes(label), hash);
    for (const absl::Span<float> input : inputs_) hash = Fingerprint(AsBytes(input), hash);
  }
  return hash;
}

}  // namespace gradwire
