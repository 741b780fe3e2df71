// The CPU back end's own kernels. Making one may throw dnnl::error.

#pragma once

#include "trainer/backend/converting_kernel.h"
#include "trainer/backend/cpu/convert.h"
#include "trainer/backend/cpu/onednn.h"
#include "trainer/backend/reference/kernels.h"

namespace gradwire::cpu {

// These take every type that their operator allows.
std::unique_ptr<Kernel> MakeKernel(Device& device, const ProductOp& op, const Signature& signature);
std::unique_ptr<Kernel> MakeKernel(Device& device, const ConvOp& op, const Signature& signature);
std::unique_ptr<Kernel> MakeKernel(Device& device, const MaxPoolOp& op, const Signature& signature);
std::unique_ptr<Kernel> MakeKernel(Device& device, const ChannelSumsOp& op,
                                   const Signature& signature);
std::unique_ptr<Kernel> MakeKernel(Device& device, const AffineOp& op, const Signature& signature);
std::unique_ptr<Kernel> MakeKernel(Device& device, const AffineGradientOp& op,
                                   const Signature& signature);
std::unique_ptr<Kernel> MakeKernel(Device& device, const NormGradientOp& op,
                                   const Signature& signature);
std::unique_ptr<Kernel> MakeKernel(Device& device, const UnaryOp& op, const Signature& signature);
std::unique_ptr<Kernel> MakeKernel(Device& device, const BinaryOp& op, const Signature& signature);
std::unique_ptr<Kernel> MakeKernel(Device& device, const RoundOp& op, const Signature& signature);

// These take float32.
std::unique_ptr<Kernel> MakeFloatKernel(Device& device, const AveragePoolOp& op);
std::unique_ptr<Kernel> MakeFloatKernel(Device& device, const ChannelTotalsOp& op);
std::unique_ptr<Kernel> MakeFloatKernel(Device& device, const BatchNormOp& op);
std::unique_ptr<Kernel> MakeFloatKernel(Device& device, const NormalizedSumsOp& op);
std::unique_ptr<Kernel> MakeFloatKernel(Device& device, const NormalizeOp& op);
std::unique_ptr<Kernel> MakeFloatKernel(Device& device, const SoftmaxOp& op);
std::unique_ptr<Kernel> MakeFloatKernel(Device& device, const SumOp& op);
std::unique_ptr<Kernel> MakeFloatKernel(Device& device, const CopyOp& op);

// The other operators take little time as plain loops.
template <typename T>
std::unique_ptr<Kernel> MakeFloatKernel(Device&, const T& op) {
  return reference::MakeFloatKernel(op);
}

// Serves `signature` with a kernel that takes float32.
inline std::unique_ptr<Kernel> InFloat32(std::unique_ptr<Kernel> kernel,
                                         const Signature& signature) {
  return Converting(std::move(kernel), Widened(signature), signature, ConvertInParallel);
}

template <typename T>
std::unique_ptr<Kernel> MakeKernel(Device& device, const T& op, const Signature& signature) {
  return InFloat32(MakeFloatKernel(device, op), signature);
}

}  // namespace gradwire::cpu
