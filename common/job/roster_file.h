// A pserver under `gradwire launch` or Kubernetes keeps its roster in a file. Its successor learns
// from that who belongs to the job, and so does a launcher.

#pragma once

#include <optional>
#include <string>

#include "common/base/status.h"
#include "proto/internal/roster.pb.h"

namespace gradwire {

inline constexpr char kRosterFileVariable[] = "GRADWIRE_ROSTER_FILE";

// A reader sees the old roster or the new one. The job waits for this call, so it syncs nothing.
absl::Status WriteRosterFile(const std::string& path, const wire::Roster& roster);
// Returns nothing unless the file holds a valid roster.
std::optional<wire::Roster> ReadRosterFile(const std::string& path);

}  // namespace gradwire
