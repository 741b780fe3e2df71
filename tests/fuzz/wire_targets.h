// The fuzz target for all that a peer can send. An input's first byte says who receives it: a
// pserver, a trainer or a rank. Messages follow, each after its length as a uint16.

#pragma once

#include <string>
#include <vector>

#include "common/base/status.h"

namespace gradwire {

// OK if the receiver's job came to its end.
absl::Status RunWire(absl::string_view bytes, const std::string& folder);
// What each side receives in whole jobs.
std::vector<std::string> WireSeeds(const std::string& folder);

}  // namespace gradwire
