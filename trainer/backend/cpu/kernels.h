// The CPU back end's kernels. These throw dnnl::error.

#pragma once

#include "trainer/backend/cpu/onednn.h"

namespace gradwire::cpu {

std::unique_ptr<Kernel> MakeKernel(Device& device, const LinearOp& op, const KernelSpec& spec);
std::unique_ptr<Kernel> MakeKernel(Device& device, const ConvOp& op, const KernelSpec& spec);
std::unique_ptr<Kernel> MakeKernel(Device& device, const ReluOp& op, const KernelSpec& spec);
std::unique_ptr<Kernel> MakeKernel(Device& device, const MaxPoolOp& op, const KernelSpec& spec);
std::unique_ptr<Kernel> MakeKernel(Device& device, const FlattenOp& op, const KernelSpec& spec);

}  // namespace gradwire::cpu
