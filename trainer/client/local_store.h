#pragma once

#include <memory>

#include "trainer/client/parameter_store.h"

namespace gradwire {

// The store of a job with one process. It updates the tensors in place, with the pservers' kernels
// and over the same blocks and buckets, so it gives the bits of a distributed job with one trainer.
// The plan is for one pserver, and the job is not relaxed.
std::unique_ptr<ParameterStore> NewLocalStore(StoreContents contents, int threads);

}  // namespace gradwire
