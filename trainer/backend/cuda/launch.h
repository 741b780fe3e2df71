// Our own kernels. Each is a body that is called once for each index, with no shared memory, no
// atomics and no order among the calls. So it is deterministic, and the host can run it too.

#pragma once

#include <cuda_runtime_api.h>

#include "trainer/backend/batch_norm.h"
#include "trainer/backend/cuda/bodies/conv.h"
#include "trainer/backend/cuda/bodies/elementwise.h"
#include "trainer/backend/cuda/bodies/loss.h"
#include "trainer/backend/cuda/bodies/moves.h"
#include "trainer/backend/cuda/bodies/norm.h"
#include "trainer/backend/cuda/bodies/pool.h"

namespace gradwire::cuda {

struct Geometry {
  static constexpr unsigned kThreads = 256;
  // Enough to fill any GPU several times. Beyond that a thread takes several indices.
  static constexpr int64_t kMaxBlocks = 4096;

  explicit Geometry(int64_t count)
      : count(count),
        blocks(count > kMaxBlocks * kThreads ? kMaxBlocks : (count - 1) / kThreads + 1) {}

  template <typename Body>
  GW_PORTABLE void RunThread(const Body& body, unsigned block, unsigned thread) const {
    for (int64_t i = int64_t{block} * kThreads + thread; i < count;
         i += int64_t{blocks} * kThreads) {
      body(i);
    }
  }

  // At least 1.
  int64_t count;
  unsigned blocks;
};

template <typename Body>
cudaError_t Launch(cudaStream_t stream, Geometry geometry, const Body& body);

// Follows the definition of Launch.
#define GW_INSTANTIATE_LAUNCH(Body) template cudaError_t Launch(cudaStream_t, Geometry, const Body&)
#define GW_INSTANTIATE_LAUNCHES            \
  GW_INSTANTIATE_LAUNCH(AddBias);          \
  GW_INSTANTIATE_LAUNCH(AveragePool);      \
  GW_INSTANTIATE_LAUNCH(BatchNormChannel); \
  GW_INSTANTIATE_LAUNCH(BatchNormElement); \
  GW_INSTANTIATE_LAUNCH(Binary);           \
  GW_INSTANTIATE_LAUNCH(Copy);             \
  GW_INSTANTIATE_LAUNCH(DirectConv);       \
  GW_INSTANTIATE_LAUNCH(Dropout);          \
  GW_INSTANTIATE_LAUNCH(Gather);           \
  GW_INSTANTIATE_LAUNCH(LossElement);      \
  GW_INSTANTIATE_LAUNCH(MaxPool);          \
  GW_INSTANTIATE_LAUNCH(Normalize);        \
  GW_INSTANTIATE_LAUNCH(Reduce);           \
  GW_INSTANTIATE_LAUNCH(Reframe);          \
  GW_INSTANTIATE_LAUNCH(Softmax);          \
  GW_INSTANTIATE_LAUNCH(StoreSums);        \
  GW_INSTANTIATE_LAUNCH(Unary)

}  // namespace gradwire::cuda
