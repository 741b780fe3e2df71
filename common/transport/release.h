// All of a job's processes must come from one release of Gradwire. The handshake compares their
// versions. Release 0.1.0 had no handshake, and is known by what it sends in its place.

#pragma once

#include "common/base/status.h"

namespace gradwire {

// Returns OK, or a FAILED_PRECONDITION that names both versions.
absl::Status CheckSameRelease(absl::string_view client, absl::string_view server);

// Returns FAILED_PRECONDITION if the method is one that only a client of release 0.1.0 calls.
absl::Status CheckNotFirstReleaseClient(absl::string_view method);

// Returns FAILED_PRECONDITION if a server has answered the greeting as one of release 0.1.0 does.
// `reply` is as much of the answer as has come.
absl::Status CheckNotFirstReleaseServer(absl::string_view reply);

}  // namespace gradwire
