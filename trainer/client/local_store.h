#pragma once

#include <memory>

#include "common/optimizer/updater.h"
#include "trainer/client/parameter_store.h"

namespace gradwire {

// The store of a job with one process. It holds a Partition, as a pserver does, so it gives the
// bits of a distributed job with one trainer. The plan has one partition and is not relaxed. The
// tensors and the gradients lie in the memory of `updater`, and each gradient is pushed whole.
std::unique_ptr<ParameterStore> NewLocalStore(StoreContents contents,
                                              std::unique_ptr<Updater> updater,
                                              uint64_t generation);

}  // namespace gradwire
