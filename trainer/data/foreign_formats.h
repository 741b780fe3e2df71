#pragma once

#include "common/base/status.h"

namespace gradwire {

// How many of a file's first bytes tell its format.
inline constexpr size_t kSignatureBytes = 512;

// Fails, naming the format, if a file that begins with these bytes is in one that is not read.
absl::Status CheckNotForeign(absl::string_view start);

}  // namespace gradwire
