#include <numeric>

#include "common/tensor/shape.h"
#include "trainer/backend/cuda/kernels.h"
#include "trainer/backend/cuda/tiling.h"

namespace gradwire::cuda {

static_assert(View::kMaxAxes >= kMaxRank);

void RunCopy(Device& device, const CopyOp& op, Input in, Output out) {
  int64_t run = op.strides.back() == 1 ? std::gcd(op.shape.back(), op.offset) : 1;
  for (size_t axis = 0; axis + 1 < op.strides.size(); ++axis) run = std::gcd(run, op.strides[axis]);
  const int64_t count = ElementCount(op.shape);
  const Contents from(count, in.type), to(count, out.type);
  WithAccess(run, {from, to}, [&]<typename Access>(Access) {
    const Copy<Access> body{{op.shape, op.strides, op.offset}, op.scatter, in, out, op.scale};
    device.Run(Each<Copy<Access>>{count / Access::kWidth, body}, from.bytes() + to.bytes());
  });
}

Made MakeKernel(Device& device, const SumOp& op, const Signature& signature) {
  return WithAccess(op.axis.inner, {signature.inputs[0]}, [&]<typename Access>(Access) {
    const Reduction reduction(op.axis, Access::kWidth);
    const auto run = [&device, reduction](const SumOp& op, const KernelArgs& args) {
      reduction.Run(device, Powers<Access>{InputOf(args, 0)},
                    PairSink{op.axis.inner, nullptr, OutputOf(args), op.scale}, args);
    };
    return PlainKernel(op, run, {reduction.scratch()});
  });
}

Made MakeKernel(Device& device, const CopyOp& op, const Signature&) {
  return PlainKernel(op, [&device](const CopyOp& op, const KernelArgs& args) {
    if (op.scatter && ElementCount(op.shape) < op.viewed)
      device.Zero(args.outputs[0], args.signature->outputs[0].bytes());
    RunCopy(device, op, InputOf(args, 0), OutputOf(args));
  });
}

Made MakeKernel(Device& device, const RoundOp& op, const Signature&) {
  return PlainKernel(op, [&device](const RoundOp& op, const KernelArgs& args) {
    Each<Round> grid{};
    for (size_t i = 0; i < op.counts.size(); ++i) {
      const int64_t first = grid.count;
      grid.count += (op.counts[i] - 1) / Round::kWidth + 1;
      grid.body.tensors[i] = {first, grid.count, op.counts[i], args.in(i), args.out<BFloat16>(i)};
    }
    device.Run(grid, args.signature->bytes());
  });
}

Made MakeKernel(Device& device, const ConcatOp& op, const Signature&) {
  return PlainKernel(op, [&device](const ConcatOp& op, const KernelArgs& args) {
    const int64_t total = std::accumulate(op.widths.begin(), op.widths.end(), int64_t{0});
    int64_t offset = 0;
    for (size_t i = 0; i < op.widths.size(); offset += op.widths[i++]) {
      RunCopy(device,
              {.shape = {op.outer, op.widths[i]},
               .strides = {total, 1},
               .offset = offset,
               .scatter = true},
              InputOf(args, i), OutputOf(args));
    }
  });
}

Made MakeKernel(Device& device, const GatherOp& op, const Signature&) {
  return PlainKernel(op, [&device](const GatherOp& op, const KernelArgs& args) {
    if (op.backward) device.Zero(args.outputs[0], args.signature->outputs[0].bytes());
    const Gather body{op,
                      op.axis.inner,
                      op.count,
                      InputOf(args, 0),
                      args.in<int64_t>(1),
                      op.backward ? args.in<int64_t>(2) : nullptr,
                      OutputOf(args)};
    device.Run(Each<Gather>{op.axis.outer * op.count * op.axis.inner, body},
               args.signature->bytes());
  });
}

}  // namespace gradwire::cuda
