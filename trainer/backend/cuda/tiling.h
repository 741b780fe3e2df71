// Chooses how blocks share a tensor [groups, rows, columns]. The choice depends only on the shape,
// never on the GPU, so every GPU adds in the same order.

#pragma once

#include "trainer/backend/cuda/device.h"

namespace gradwire::cuda {

// For a Tiled grid whose threads take `width` columns each.
Tiling TilingOf(Around shape, int width);

// Reduces the rows in one launch; or in two, if the groups and columns alone would leave most of a
// GPU idle.
class Reduction {
 public:
  explicit Reduction(Around shape, int width = 1);

  // In floats.
  size_t scratch() const { return AlignedCount(Partials().floats()); }

  // With `largest`, as for Reduced.
  template <typename Source, typename Sink>
  void Run(Device& device, const Source& source, const Sink& sink, const KernelArgs& args,
           bool largest = false) const {
    const size_t bytes = args.signature->bytes();
    if (first_.parts.value() == 1)
      return device.Run(Reduced<Source, Sink>{first_, largest, source, sink}, bytes);
    double* partials = reinterpret_cast<double*>(args.scratch);
    const int64_t columns = first_.shape.inner;
    device.Run(Reduced<Source, PairSink>{first_, largest, source, {columns, partials}},
               bytes + Partials().bytes());
    const StoredPairs stored{{partials, columns}, first_.parts.value(), largest};
    device.Run(Reduced<StoredPairs, Sink>{second_, largest, stored, sink}, Partials().bytes());
  }

 private:
  Contents Partials() const;

  Tiling first_, second_;
};

}  // namespace gradwire::cuda
