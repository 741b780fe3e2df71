// The CUDA back end's kernels. `device` must outlive them.

#pragma once

#include "trainer/backend/cuda/device.h"

namespace gradwire::cuda {

using Made = absl::StatusOr<std::unique_ptr<Kernel>>;

Made MakeKernel(Device& device, const ProductOp& op);
Made MakeKernel(Device& device, const ConvOp& op);
Made MakeKernel(Device& device, const MaxPoolOp& op);
Made MakeKernel(Device& device, const AveragePoolOp& op);
Made MakeKernel(Device& device, const ChannelSumsOp& op);
Made MakeKernel(Device& device, const BatchNormOp& op);
Made MakeKernel(Device& device, const NormalizeOp& op);
Made MakeKernel(Device& device, const SoftmaxOp& op);
Made MakeKernel(Device& device, const UnaryOp& op);
Made MakeKernel(Device& device, const BinaryOp& op);
Made MakeKernel(Device& device, const DropoutOp& op);
Made MakeKernel(Device& device, const SumOp& op);
Made MakeKernel(Device& device, const CopyOp& op);
Made MakeKernel(Device& device, const ConcatOp& op);
Made MakeKernel(Device& device, const GatherOp& op);
Made MakeKernel(Device& device, const LossOp& op);

}  // namespace gradwire::cuda
