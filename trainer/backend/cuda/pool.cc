// cuDNN's pooling has no dilation, and no padding that differs between the two ends.

#include "trainer/backend/cuda/kernels.h"

namespace gradwire::cuda {

Made MakeKernel(Device& device, const MaxPoolOp& op, const Signature& signature) {
  if (op.pooling.height.kernel * op.pooling.width.kernel > INT32_MAX) {
    return Exhausted("a window has more than 2^31 taps");
  }
  const auto run = [&device](const MaxPoolOp& op, const KernelArgs& args) {
    const Contents &in = args.signature->inputs[0], &out = args.signature->outputs[0];
    int32_t* winners =
        op.backward ? const_cast<int32_t*>(args.in<int32_t>(3)) : args.out<int32_t>(1);
    WithAccess(op.pooling.channels, {in, out}, [&]<typename Access>(Access) {
      const MaxPool<Access> body{
          {op.pooling, op.backward}, op.backward, InputOf(args, 0), OutputOf(args), winners};
      device.Run(Each<MaxPool<Access>>{out.count / Access::kWidth, body},
                 in.bytes() + out.bytes() + (op.backward ? in : out).count * sizeof(int32_t));
    });
  };
  return PlainKernel(op, run, {.saved = size_t(signature.outputs[0].count)});
}

Made MakeKernel(Device& device, const AveragePoolOp& op, const Signature&) {
  return PlainKernel(op, [&device](const AveragePoolOp& op, const KernelArgs& args) {
    const Contents &in = args.signature->inputs[0], &out = args.signature->outputs[0];
    WithAccess(op.pooling.channels, {in, out}, [&]<typename Access>(Access) {
      const AveragePool<Access> body{
          op, {op.pooling, op.backward}, InputOf(args, 0), OutputOf(args)};
      device.Run(Each<AveragePool<Access>>{out.count / Access::kWidth, body},
                 args.signature->bytes());
    });
  });
}

}  // namespace gradwire::cuda
