// An eager call is one so small that its data travels with the announcements.

#pragma once

#include "collective/agreement.h"
#include "collective/scattered.h"

namespace gradwire::collective {

// Returns whether a member, whose announcement has been checked, can send its data with it.
bool FitsAnnouncement(const Announce& announce, const std::vector<int>& ranks, int member);

// The result shares the bytes. `range` lies within the payload.
Payload Slice(const Payload& payload, ByteRange range);

// Reduces one member's parts from all members into its output, or puts them there one after
// another.
void JoinParts(const Agreement& agreement, absl::Span<const Payload> parts,
               const Scattered& output);

absl::Status WrongSize(int rank);

}  // namespace gradwire::collective
