#include "trainer/data/synthetic.h"

#include <algorithm>
#include <cmath>

#include "common/base/random.h"
#include "common/tensor/random_fill.h"

namespace gradwire {
namespace {

class SyntheticData : public DataSource {
 public:
  SyntheticData(SampleSpec spec, Split split) : spec_(std::move(spec)), split_(split) {}

  int64_t size() const override { return split_ == Split::kTrain ? 10'240 : 1'024; }
  std::optional<uint64_t> fingerprint() const override { return key(); }

  absl::Status Read(int64_t row, Sample& sample) const override {
    const uint64_t row_key = RandomAt(key(), row);
    sample.label = row_key % std::max<int64_t>(2, spec_.outputs);
    for (size_t i = 0; i < sample.target.size(); ++i) sample.target[i] = int64_t(i) == sample.label;
    for (size_t i = 0; i < sample.inputs.size(); ++i) {
      // Half of the ids are the class's.
      const auto id = [&](size_t j) -> uint64_t {
        const uint64_t noise = RandomAt(RandomAt(row_key, i), j);
        return (noise >> 63 ? noise : RandomAt(RandomAt(sample.label, i), j)) %
               spec_.inputs[i].id_limit;
      };
      for (size_t j = 0; j < sample.ids[i].size(); ++j) sample.ids[i][j] = id(j);
      for (size_t j = 0; spec_.inputs[i].list && j < RandomAt(~row_key, i) % 3; ++j) {
        sample.lists[i].push_back({id(j)});
      }
      if (spec_.inputs[i].ids) continue;
      // A wide input is scaled down, so that the usual learning rates suit it too.
      const float bound = std::min(1.0, std::sqrt(800.0 / sample.inputs[i].size()));
      FillUniform(RandomAt(sample.label, i), bound / 2, sample.inputs[i]);
      AddUniform(RandomAt(row_key, i), bound, sample.inputs[i]);
    }
    return absl::OkStatus();
  }

 private:
  uint64_t key() const { return RandomAt(~uint64_t{0}, split_ == Split::kTrain); }

  const SampleSpec spec_;
  const Split split_;
};

}  // namespace

Source NewSyntheticData(SampleSpec spec, Split split) {
  return std::make_shared<SyntheticData>(std::move(spec), split);
}

}  // namespace gradwire
