#pragma once

#include <memory>

#include "common/optimizer/host_updater.h"
#include "trainer/client/parameter_store.h"

namespace gradwire {

// The store of a job with one process. It updates the tensors in place, with the pservers' kernels
// and over the same blocks and buckets, so it gives the bits of a distributed job with one trainer.
// The plan is for one pserver, and the job is not relaxed. The tensors and the gradients lie in
// the memory of `updater`, and each gradient is pushed whole.
std::unique_ptr<ParameterStore> NewLocalStore(StoreContents contents,
                                              std::unique_ptr<Updater> updater);

}  // namespace gradwire
