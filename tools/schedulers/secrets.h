// How a manifest gets its token, and keeps it from the other users of this machine.

#pragma once

#include <string>

#include "common/base/status.h"

namespace gradwire {

// Returns a token that only this user can derive from `job`, and that is the same each time. It
// follows from a private key in $XDG_STATE_HOME/gradwire or ~/.local/state/gradwire, which the
// first call makes. Where no private file can be kept there, each call returns a fresh token.
std::string TokenFor(absl::string_view job);

// If `fd` is a regular file, this takes away the permissions of its group and of others. It fails
// if they could still read the file.
absl::Status MakePrivate(int fd);

}  // namespace gradwire
