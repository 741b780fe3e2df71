// Which files a glob or a folder stands for. Lists are in natural order: day_2 comes before day_10.

#pragma once

#include <string>
#include <vector>

#include "common/base/status.h"

namespace gradwire {

enum class Split { kTrain, kTest };
using Paths = std::vector<std::string>;

// A name that is no pattern, or that a file has, stands for itself.
absl::StatusOr<Paths> ExpandGlob(const std::string& pattern);

// These may be empty.
absl::StatusOr<Paths> FindCifar(const std::string& folder, Split split);
absl::StatusOr<Paths> FindNpy(const std::string& folder);

// IDX files are named as MNIST's are: `train-images-idx3-ubyte` and `train-labels-idx1-ubyte`, with
// or without `.gz`, a prefix, or a dot before `idx`. The test split's name is `t10k` or `test`.
// NOT_FOUND if the folder has no file of that split at all.
absl::StatusOr<std::string> FindIdxImages(const std::string& folder, Split split);
absl::StatusOr<std::string> FindIdxLabels(const std::string& images);

}  // namespace gradwire
