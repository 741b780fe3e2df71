// Which files a glob or a folder stands for. Lists are in natural order: day_2 comes before day_10.

#pragma once

#include <map>
#include <set>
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
absl::StatusOr<Paths> FindParquet(const std::string& folder);

// IDX files are named as MNIST's are: `train-images-idx3-ubyte` and `train-labels-idx1-ubyte`, with
// or without `.gz`, a prefix, or a dot before `idx`. The test split's name is `t10k` or `test`.
// NOT_FOUND if the folder has no file of that split at all.
absl::StatusOr<std::string> FindIdxImages(const std::string& folder, Split split);

// Finds the labels that belong to IDX files of images. It lists each folder only once.
class IdxLabelFinder {
 public:
  absl::StatusOr<std::string> Find(const std::string& images);

 private:
  // The names in each folder.
  std::map<std::string, std::set<std::string>> listings_;
};

}  // namespace gradwire
