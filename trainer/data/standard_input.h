// Data is read more than once, so standard input is first copied to a temporary file.

#pragma once

#include <string>

#include "common/base/status.h"

namespace gradwire {

// What stands for standard input among the paths of a data set, and so in errors.
inline constexpr char kStandardInput[] = "<stdin>";

// A path at which the data can be opened again and again. For standard input, the first call reads
// it to its end. The copy has no name, and so goes with the process. A pipe is an error.
absl::StatusOr<std::string> RereadablePath(const std::string& path);

}  // namespace gradwire
