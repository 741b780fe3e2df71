// Each operator as plain loops, on float32.

#pragma once

#include "trainer/backend/backend.h"

namespace gradwire::reference {

void Run(const ProductOp& op, const KernelArgs& args);
void Run(const ConvOp& op, const KernelArgs& args);
void Run(const MaxPoolOp& op, const KernelArgs& args);
void Run(const AveragePoolOp& op, const KernelArgs& args);
void Run(const ChannelSumsOp& op, const KernelArgs& args);
void Run(const ChannelTotalsOp& op, const KernelArgs& args);
void Run(const BatchNormOp& op, const KernelArgs& args);
void Run(const NormalizedSumsOp& op, const KernelArgs& args);
void Run(const AffineOp& op, const KernelArgs& args);
void Run(const AffineGradientOp& op, const KernelArgs& args);
void Run(const NormGradientOp& op, const KernelArgs& args);
void Run(const NormalizeOp& op, const KernelArgs& args);
void Run(const SoftmaxOp& op, const KernelArgs& args);
void Run(const UnaryOp& op, const KernelArgs& args);
void Run(const BinaryOp& op, const KernelArgs& args);
void Run(const DropoutOp& op, const KernelArgs& args);
void Run(const SumOp& op, const KernelArgs& args);
void Run(const CopyOp& op, const KernelArgs& args);
void Run(const RoundOp& op, const KernelArgs& args);
void Run(const ConcatOp& op, const KernelArgs& args);
void Run(const GatherOp& op, const KernelArgs& args);
void Run(const LossOp& op, const KernelArgs& args);

std::unique_ptr<Kernel> MakeFloatKernel(const Op& op);

// Calls `visit(source, tap)` for each tap of the window at `pixel` that is not padding. `source`
// and `pixel` count the pixels of all input and output images, and `tap` counts through the window.
template <typename Visit>
[[gnu::always_inline]] inline void ForEachTap(const Sweep& height, const Sweep& width,
                                              int64_t pixel, Visit visit) {
  const int64_t column = pixel % width.out, row = pixel / width.out % height.out,
                image = pixel / width.out / height.out;
  for (int64_t i = 0; i < height.kernel; ++i) {
    const int64_t y = height.Source(row, i);
    for (int64_t j = 0; j < width.kernel && height.Inside(y); ++j) {
      const int64_t x = width.Source(column, j);
      if (width.Inside(x)) visit((image * height.in + y) * width.in + x, i * width.kernel + j);
    }
  }
}

}  // namespace gradwire::reference
