#include "trainer/backend/cuda/kernels.h"

namespace gradwire::cuda {

Made MakeKernel(Device& device, const ChannelSumsOp& op) {
  const Reduction reduction({1, op.rows, op.channels});
  const auto run = [&device, reduction](const ChannelSumsOp& op, const KernelArgs& args) {
    const Pair* sums = reduction.Run(device, {.a = args.in(0), .b = args.in(1)}, args.scratch);
    device.Run(op.channels, StoreSums{op.channels, sums, args.out<double>()});
  };
  return PlainKernel(op, run, {reduction.scratch()});
}

Made MakeKernel(Device& device, const BatchNormOp& op) {
  const auto run = [&device](const BatchNormOp& op, const KernelArgs& args) {
    const BatchNormChannel channel(op, args);
    device.Run(op.channels, channel);
    device.Run(op.rows * op.channels,
               BatchNormElement{op.channels, channel.lines, args.in(op.backward ? 1 : 0),
                                op.backward ? args.in(0) : nullptr, args.out(op.backward ? 2 : 0)});
  };
  return PlainKernel(op, run, {ChannelLines::kFloatsPerChannel * op.channels});
}

Made MakeKernel(Device& device, const NormalizeOp& op) {
  const Reduction reduction({op.rows, op.width});
  const auto run = [&device, reduction](const NormalizeOp& op, const KernelArgs& args) {
    Normalize body{op, args.in(op.backward ? 1 : 0)};
    body.sums = reduction.Run(device, {.a = body.x, .b = body.x}, args.scratch);
    if (op.backward) {
      body.dy = args.in(0);
      body.dy_sums =
          reduction.Run(device, {.a = body.dy, .b = body.x}, args.scratch + reduction.scratch());
    }
    body.out = args.out();
    device.Run(op.rows * op.width, body);
  };
  return PlainKernel(op, run, {2 * reduction.scratch()});
}

Made MakeKernel(Device& device, const SoftmaxOp& op) {
  const Reduction reduction(op.axis);
  const auto run = [&device, reduction](const SoftmaxOp& op, const KernelArgs& args) {
    Softmax body{op, args.in(op.backward ? 1 : 0)};
    if (op.backward) {
      body.dy = args.in(0);
      body.sums = reduction.Run(device, {.a = body.dy, .b = body.v}, args.scratch);
    } else {
      body.largest =
          reduction.Run(device, {Reduce::Source::kLargest, body.v, body.v}, args.scratch);
      body.sums =
          reduction.Run(device, {Reduce::Source::kExponentials, body.v, nullptr, body.largest},
                        args.scratch + reduction.scratch());
    }
    body.out = args.out();
    device.Run(op.axis.count(), body);
  };
  return PlainKernel(op, run, {2 * reduction.scratch()});
}

}  // namespace gradwire::cuda
