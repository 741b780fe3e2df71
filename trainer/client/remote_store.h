#pragma once

#include "trainer/client/runtime.h"

namespace gradwire {

// The store of a distributed job, whose calls wait for a Session that `runtime` drives. Each roster
// gets a new Session, and the store then brings `options` and the plan of `contents` up to date.
// Both must outlive it. It must have finished or been aborted before it is destroyed.
std::unique_ptr<ParameterStore> NewRemoteStore(SessionOptions& options, StoreContents& contents,
                                               Runtime& runtime);

}  // namespace gradwire
