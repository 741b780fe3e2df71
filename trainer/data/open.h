// The data sources that `--data` and `--eval_data` can name.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/tensor/shape.h"
#include "trainer/data/data_source.h"

namespace gradwire {

enum class Split { kTrain, kTest };

// What a model takes.
struct SampleSpec {
  // Without the batch axis.
  std::vector<Shape> inputs;
  int64_t classes = 0;
};

// `name` is `synthetic`, a folder of IDX files, or an IDX file of images.
absl::StatusOr<std::shared_ptr<DataSource>> OpenData(const std::string& name, Split split,
                                                     const SampleSpec& spec);

// The test set that comes with the training set `name`, or null if there is none.
absl::StatusOr<std::shared_ptr<DataSource>> OpenDefaultTestData(const std::string& name,
                                                                const SampleSpec& spec);

absl::Status LabelOutOfRange(int64_t row, double label, int64_t classes);

}  // namespace gradwire
