#pragma once

#include "trainer/backend/backend.h"

namespace gradwire {

// The back end's Updater must give the host's bits, with every optimizer, and find the same block
// that is not finite.
void ExpectTheHostsUpdates(Backend& backend);

}  // namespace gradwire
