// The CPU back end's own kernels. Making one may throw dnnl::error.

#pragma once

#include "trainer/backend/cpu/onednn.h"
#include "trainer/backend/reference/kernels.h"

namespace gradwire::cpu {

std::unique_ptr<Kernel> MakeKernel(Device& device, const ProductOp& op);
std::unique_ptr<Kernel> MakeKernel(Device& device, const ConvOp& op);
std::unique_ptr<Kernel> MakeKernel(Device& device, const MaxPoolOp& op);
std::unique_ptr<Kernel> MakeKernel(Device& device, const AveragePoolOp& op);
std::unique_ptr<Kernel> MakeKernel(Device& device, const ChannelSumsOp& op);
std::unique_ptr<Kernel> MakeKernel(Device& device, const BatchNormOp& op);
std::unique_ptr<Kernel> MakeKernel(Device& device, const NormalizeOp& op);
std::unique_ptr<Kernel> MakeKernel(Device& device, const SoftmaxOp& op);
std::unique_ptr<Kernel> MakeKernel(Device& device, const UnaryOp& op);
std::unique_ptr<Kernel> MakeKernel(Device& device, const BinaryOp& op);
std::unique_ptr<Kernel> MakeKernel(Device& device, const SumOp& op);
std::unique_ptr<Kernel> MakeKernel(Device& device, const CopyOp& op);

// The other operators take little time as plain loops.
template <typename T>
std::unique_ptr<Kernel> MakeKernel(Device&, const T& op) {
  return reference::MakeKernel(op);
}

}  // namespace gradwire::cpu
