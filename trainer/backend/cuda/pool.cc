// cuDNN's pooling has no dilation, and no padding that differs between the two ends.

#include "trainer/backend/cuda/kernels.h"

namespace gradwire::cuda {
namespace {

int64_t CountOf(const Pooling& p, bool input) {
  return p.batch * p.channels * (input ? p.height.in * p.width.in : p.height.out * p.width.out);
}

}  // namespace

Made MakeKernel(Device& device, const MaxPoolOp& op) {
  if (op.pooling.height.kernel * op.pooling.width.kernel > INT32_MAX) {
    return Exhausted("a window has more than 2^31 taps");
  }
  const auto run = [&device](const MaxPoolOp& op, const KernelArgs& args) {
    int32_t* winners =
        op.backward ? const_cast<int32_t*>(args.in<int32_t>(3)) : args.out<int32_t>(1);
    device.Run(CountOf(op.pooling, op.backward), MaxPool{op, args.in(0), args.out(), winners});
  };
  return PlainKernel(op, run, {.saved = size_t(CountOf(op.pooling, false))});
}

Made MakeKernel(Device& device, const AveragePoolOp& op) {
  return PlainKernel(op, [&device](const AveragePoolOp& op, const KernelArgs& args) {
    device.Run(CountOf(op.pooling, op.backward), AveragePool{op, args.in(0), args.out()});
  });
}

}  // namespace gradwire::cuda
