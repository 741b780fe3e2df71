// The calls of a large group go through its first member, the hub. Each other member sends its
// announcement there, and gets one Summary of all of them back. So a call takes two hops, and a
// number of messages that grows with the group and not with its square. These are pure functions.

#pragma once

#include "collective/agreement.h"
#include "common/base/payload.h"

namespace gradwire::collective {

inline constexpr int kHub = 0;

// In a smaller group, every member announces its calls to every other, which takes one hop.
inline bool HasHub(size_t members) { return members > 4; }

// The announcements of members that have not made the call are null.
wire::Summary Summarize(const Announcements& announces);
absl::StatusOr<Announcements> ReadSummary(const wire::Summary& summary, size_t members);

// Returns each member's result of an eager call, from every member's whole input.
absl::StatusOr<std::vector<Payload>> ResultsAtHub(const Agreement& agreement,
                                                  const std::vector<int>& ranks,
                                                  const std::vector<Payload>& inputs);

}  // namespace gradwire::collective
