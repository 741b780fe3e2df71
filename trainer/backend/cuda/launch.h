// Starts our own kernels. launch.cu defines Launch for a GPU, and the tests' emulator for the host.

#pragma once

#include <cuda_runtime_api.h>

#include "trainer/backend/cuda/bodies/batch_norm.h"
#include "trainer/backend/cuda/bodies/conv.h"
#include "trainer/backend/cuda/bodies/elementwise.h"
#include "trainer/backend/cuda/bodies/loss.h"
#include "trainer/backend/cuda/bodies/moves.h"
#include "trainer/backend/cuda/bodies/norm.h"
#include "trainer/backend/cuda/bodies/pool.h"
#include "trainer/backend/cuda/bodies/reduce.h"
#include "trainer/backend/cuda/bodies/update.h"

namespace gradwire::cuda {

// Whether a grid's blocks have shared memory, and a second phase.
template <typename Grid>
concept HasShared = requires {
  typename Grid::Shared;
};

// `grid` is one of bodies/grids.h. `bytes` is the size of the tensors that it reads and writes,
// which only the emulator uses, to count them.
template <typename Grid>
cudaError_t Launch(cudaStream_t stream, const Grid& grid, size_t bytes);

#define GW_INSTANTIATE_LAUNCH(...) \
  template cudaError_t Launch(cudaStream_t, const __VA_ARGS__&, size_t)

#define GW_INSTANTIATE_LAUNCHES_WITH(Access)                        \
  GW_INSTANTIATE_LAUNCH(Each<AveragePool<Access>>);                 \
  GW_INSTANTIATE_LAUNCH(Each<Binary<Access>>);                      \
  GW_INSTANTIATE_LAUNCH(Each<Copy<Access>>);                        \
  GW_INSTANTIATE_LAUNCH(Each<MaxPool<Access>>);                     \
  GW_INSTANTIATE_LAUNCH(Each<Unary<Access>>);                       \
  GW_INSTANTIATE_LAUNCH(Reduced<JoinedGradient<Access>, PairSink>); \
  GW_INSTANTIATE_LAUNCH(Reduced<MaskedGradient<Access>, PairSink>); \
  GW_INSTANTIATE_LAUNCH(Reduced<Powers<Access>, PairSink>);         \
  GW_INSTANTIATE_LAUNCH(Tiled<Affine<Access>>);                     \
  GW_INSTANTIATE_LAUNCH(Tiled<NormGradient<Access>>)

// Follows the definition of Launch.
#define GW_INSTANTIATE_LAUNCHES                               \
  GW_INSTANTIATE_LAUNCHES_WITH(Mixed<1>);                     \
  GW_INSTANTIATE_LAUNCHES_WITH(Mixed<4>);                     \
  GW_INSTANTIATE_LAUNCHES_WITH(Uniform<BFloat16>);            \
  GW_INSTANTIATE_LAUNCHES_WITH(Uniform<float>);               \
  GW_INSTANTIATE_LAUNCH(Each<DirectConv>);                    \
  GW_INSTANTIATE_LAUNCH(Each<Dropout>);                       \
  GW_INSTANTIATE_LAUNCH(Each<Gather>);                        \
  GW_INSTANTIATE_LAUNCH(Each<NormalizedSums>);                \
  GW_INSTANTIATE_LAUNCH(Each<Reframe>);                       \
  GW_INSTANTIATE_LAUNCH(Each<Round>);                         \
  GW_INSTANTIATE_LAUNCH(Each<SumSquares>);                    \
  GW_INSTANTIATE_LAUNCH(Each<UpdatePieces>);                  \
  GW_INSTANTIATE_LAUNCH(Reduced<SampleTerms, PairSink>);      \
  GW_INSTANTIATE_LAUNCH(Reduced<StoredPairs, BatchNormSink>); \
  GW_INSTANTIATE_LAUNCH(Reduced<StoredPairs, PairSink>);      \
  GW_INSTANTIATE_LAUNCH(Reduced<Terms, PairSink>);            \
  GW_INSTANTIATE_LAUNCH(Tiled<Normalize>);                    \
  GW_INSTANTIATE_LAUNCH(Tiled<RowLoss>);                      \
  GW_INSTANTIATE_LAUNCH(Tiled<Softmax>)

}  // namespace gradwire::cuda
