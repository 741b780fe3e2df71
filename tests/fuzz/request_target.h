// The fuzz target for the body of an inference request. A line break ends its JSON, and binary
// tensors may follow.

#pragma once

#include <string>
#include <vector>

#include "common/base/status.h"

namespace gradwire {

// OK if one of a few models gives scores for it.
absl::Status RunRequest(absl::string_view bytes, const std::string& folder);
std::vector<std::string> RequestSeeds(const std::string& folder);

}  // namespace gradwire
