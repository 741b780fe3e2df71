#include "trainer/backend/cuda/kernels.h"

namespace gradwire::cuda {

Made MakeKernel(Device& device, const LossOp& op) {
  const Reduction reduction({op.rows, op.width});
  const auto run = [&device, reduction](const LossOp& op, const KernelArgs& args) {
    const bool classes = op.loss == Loss::kCrossEntropy;
    const float *x = args.in(0), *other = args.in(classes ? 2 : 1);
    const auto kind = classes ? Reduce::Source::kLargest : Reduce::Source::kLosses;
    const Pair* rows = reduction.Run(device, {kind, x, other, nullptr, op.loss}, args.scratch);
    device.Run(op.rows * op.width,
               LossElement{op, 1.0 / args.step.global_rows, x, other, args.in<int64_t>(1), rows,
                           args.out<double>(), args.outputs.size() > 1 ? args.out(1) : nullptr});
  };
  return PlainKernel(op, run, {reduction.scratch()});
}

}  // namespace gradwire::cuda
