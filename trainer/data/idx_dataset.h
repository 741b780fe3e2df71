// Pairs of IDX files named as MNIST's are: `train-images-idx3-ubyte` and `train-labels-idx1-ubyte`,
// with or without `.gz`, a prefix, or a dot before `idx`.

#pragma once

#include <memory>
#include <string>

#include "trainer/data/open.h"

namespace gradwire {

// The path of a split's images in `folder`. The test split's name is `t10k` or `test`. NOT_FOUND if
// the folder has no file of that split at all.
absl::StatusOr<std::string> FindIdxImages(const std::string& folder, Split split);

// Reads the images and the labels beside them, and checks both against `spec`.
absl::StatusOr<std::shared_ptr<DataSource>> OpenIdxPair(const std::string& images_path,
                                                        const SampleSpec& spec);

}  // namespace gradwire
