#pragma once

#include <memory>
#include <vector>

#include "trainer/client/parameter_store.h"

namespace gradwire {

// The store of a job with one process. It updates `tensors` in place, with the pservers' kernels
// and over the same blocks, so it gives the bits of a distributed job with one trainer.
std::unique_ptr<ParameterStore> NewLocalStore(v1::TrainerProgram program,
                                              std::vector<float*> tensors, int threads);

}  // namespace gradwire
