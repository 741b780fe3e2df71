#pragma once

#include "trainer/backend/cuda/device.h"

namespace gradwire::cuda {

// Runs on the device's stream, with memory from `backend`. Both must outlive it.
std::unique_ptr<Updater> NewUpdater(Device& device, Backend& backend);

}  // namespace gradwire::cuda
