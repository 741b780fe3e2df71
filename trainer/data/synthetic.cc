#include "trainer/data/synthetic.h"

#include <algorithm>
#include <cmath>

#include "common/base/random.h"
#include "common/tensor/random_fill.h"

namespace gradwire {
namespace {

class SyntheticData : public DataSource {
 public:
  SyntheticData(int64_t classes, Split split) : classes_(classes), split_(split) {}

  int64_t size() const override { return split_ == Split::kTrain ? 10'240 : 1'024; }
  std::optional<uint64_t> fingerprint() const override { return key(); }

  absl::Status Read(int64_t row, Sample& sample) const override {
    const uint64_t row_key = RandomAt(key(), row);
    sample.label = row_key % classes_;
    for (size_t i = 0; i < sample.inputs.size(); ++i) {
      // A wide input is scaled down, so that the usual learning rates suit it too.
      const float bound = std::min(1.0, std::sqrt(800.0 / sample.inputs[i].size()));
      FillUniform(RandomAt(sample.label, i), bound / 2, sample.inputs[i]);
      AddUniform(RandomAt(row_key, i), bound, sample.inputs[i]);
    }
    return absl::OkStatus();
  }

 private:
  uint64_t key() const { return RandomAt(~uint64_t{0}, split_ == Split::kTrain); }

  const int64_t classes_;
  const Split split_;
};

}  // namespace

std::shared_ptr<DataSource> NewSyntheticData(int64_t classes, Split split) {
  return std::make_shared<SyntheticData>(classes, split);
}

}  // namespace gradwire
