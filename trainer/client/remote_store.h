#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "trainer/client/parameter_store.h"
#include "trainer/client/session.h"

namespace gradwire {

// The store of a distributed job. A thread of its own serves the streams from the start, so
// gradients and values travel, and heartbeats go on, whatever the trainer is doing. That thread
// polls `interruption`, and aborts with its error.
std::unique_ptr<ParameterStore> NewRemoteStore(
    SessionOptions options, StoreContents contents,
    std::function<absl::Status()> interruption = nullptr);

}  // namespace gradwire
