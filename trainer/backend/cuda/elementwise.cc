#include "common/tensor/shape.h"
#include "trainer/backend/cuda/kernels.h"

namespace gradwire::cuda {

Made MakeKernel(Device& device, const UnaryOp& op) {
  return PlainKernel(op, [&device](const UnaryOp& op, const KernelArgs& args) {
    device.Run(op.count,
               Unary{op.function, args.in(0), op.backward ? args.in(1) : nullptr, args.out()});
  });
}

Made MakeKernel(Device& device, const BinaryOp& op) {
  return PlainKernel(op, [&device](const BinaryOp& op, const KernelArgs& args) {
    device.Run(ElementCount(op.shape), Binary{op.arithmetic,
                                              {op.shape, op.a_strides},
                                              {op.shape, op.b_strides},
                                              args.in(0),
                                              args.in(1),
                                              args.out()});
  });
}

Made MakeKernel(Device& device, const DropoutOp& op) {
  return PlainKernel(op, [&device](DropoutOp op, const KernelArgs& args) {
    op.key = RandomAt(args.step.key, op.key);
    device.Run(op.axis.count(),
               Dropout{op, op.batched ? args.step.first : 0, args.in(0), args.out()});
  });
}

}  // namespace gradwire::cuda
