#pragma once

#include <memory>

#include "common/optimizer/updater.h"

namespace gradwire {

// An Updater of host memory, on `threads` threads that include the caller's.
std::unique_ptr<Updater> NewHostUpdater(int threads);

}  // namespace gradwire
