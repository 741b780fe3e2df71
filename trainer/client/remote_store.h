#pragma once

#include "trainer/client/runtime.h"

namespace gradwire {

// The store of a distributed job, whose calls wait for a Session that `runtime` drives.
std::unique_ptr<ParameterStore> NewRemoteStore(SessionOptions options, StoreContents contents,
                                               Runtime& runtime);

}  // namespace gradwire
