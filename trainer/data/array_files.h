// The binary formats. Each file is read whole, and an error names it.

#pragma once

#include <string>
#include <vector>

#include "trainer/data/array.h"

namespace gradwire {

using Arrays = std::vector<Array>;

// MNIST's: two zero bytes, a type, a rank, 32-bit sizes, then the elements, all big-endian.
// Unsigned bytes are pixels.
absl::StatusOr<Array> ReadIdx(const std::string& path);

// CIFAR-10's, or CIFAR-100's with the fine labels: "image" [rows, 3, 32, 32] and "label".
absl::StatusOr<Arrays> ReadCifar(const std::string& path);

// NumPy's, in any order of axes and bytes.
absl::StatusOr<Array> ReadNpy(const std::string& path);

// The arrays of an .npz. Those that hold no rows of numbers, such as class names, are left out, and
// `skipped` gets the reason for each.
absl::StatusOr<Arrays> ReadNpz(const std::string& path, std::vector<std::string>& skipped);

}  // namespace gradwire
