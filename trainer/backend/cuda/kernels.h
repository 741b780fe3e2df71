// The CUDA back end's kernels. `device` must outlive them.

#pragma once

#include "trainer/backend/cuda/device.h"

namespace gradwire::cuda {

using Made = absl::StatusOr<std::unique_ptr<Kernel>>;

Made MakeKernel(Device& device, const ProductOp& op, const Signature& signature);
Made MakeKernel(Device& device, const ConvOp& op, const Signature& signature);
Made MakeKernel(Device& device, const MaxPoolOp& op, const Signature& signature);
Made MakeKernel(Device& device, const AveragePoolOp& op, const Signature& signature);
Made MakeKernel(Device& device, const ChannelSumsOp& op, const Signature& signature);
Made MakeKernel(Device& device, const ChannelTotalsOp& op, const Signature& signature);
Made MakeKernel(Device& device, const BatchNormOp& op, const Signature& signature);
Made MakeKernel(Device& device, const NormalizedSumsOp& op, const Signature& signature);
Made MakeKernel(Device& device, const AffineOp& op, const Signature& signature);
Made MakeKernel(Device& device, const AffineGradientOp& op, const Signature& signature);
Made MakeKernel(Device& device, const NormGradientOp& op, const Signature& signature);
Made MakeKernel(Device& device, const NormalizeOp& op, const Signature& signature);
Made MakeKernel(Device& device, const SoftmaxOp& op, const Signature& signature);
Made MakeKernel(Device& device, const UnaryOp& op, const Signature& signature);
Made MakeKernel(Device& device, const BinaryOp& op, const Signature& signature);
Made MakeKernel(Device& device, const DropoutOp& op, const Signature& signature);
Made MakeKernel(Device& device, const SumOp& op, const Signature& signature);
Made MakeKernel(Device& device, const CopyOp& op, const Signature& signature);
Made MakeKernel(Device& device, const RoundOp& op, const Signature& signature);
Made MakeKernel(Device& device, const ConcatOp& op, const Signature& signature);
Made MakeKernel(Device& device, const GatherOp& op, const Signature& signature);
Made MakeKernel(Device& device, const LossOp& op, const Signature& signature);

// Launches that other kernels use too.

// A CopyOp, except that it zeroes nothing.
void RunCopy(Device& device, const CopyOp& op, Input in, Output out);

// out = activation(in + bias), for `rows` rows of `width`. The bias may be null, and `in` may be
// where `out` is. It launches nothing if that would change nothing.
struct Epilogue {
  int64_t rows, width;
  const float* bias;
  std::optional<Function> activation;
};
void RunEpilogue(Device& device, const Epilogue& epilogue, Input in, Output out);

}  // namespace gradwire::cuda
