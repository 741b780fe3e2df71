#pragma once

#include <string>
#include <vector>

#include "proto/internal/collective.pb.h"

namespace gradwire::collective {

// The ranks that `rank` waits for, directly or through others, if `rank` itself is among them.
// Otherwise empty. `presences` are by rank, and may name ranks that do not exist.
std::vector<int> FindDeadlock(const std::vector<wire::Presence>& presences, int rank);

// What each of `ranks` is doing.
std::string DescribeWaits(const std::vector<wire::Presence>& presences,
                          const std::vector<int>& ranks);

}  // namespace gradwire::collective
