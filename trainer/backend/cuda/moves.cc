#include <numeric>
#include <utility>

#include "common/tensor/shape.h"
#include "trainer/backend/cuda/kernels.h"

namespace gradwire::cuda {

static_assert(View::kMaxAxes >= kMaxRank);

Made MakeKernel(Device& device, const SumOp& op) {
  const Reduction reduction(op.axis);
  const auto run = [&device, reduction](const SumOp& op, const KernelArgs& args) {
    const Pair* sums = reduction.Run(device, {.a = args.in(0), .b = args.in(0)}, args.scratch);
    const int64_t lines = op.axis.outer * op.axis.inner;
    device.Run(lines, StoreSums{lines, sums, nullptr, args.out(), op.scale});
  };
  return PlainKernel(op, run, {reduction.scratch()});
}

Made MakeKernel(Device& device, const CopyOp& op) {
  return PlainKernel(op, [&device](const CopyOp& op, const KernelArgs& args) {
    const int64_t count = ElementCount(op.shape);
    if (op.scatter && count < op.viewed) device.Zero(args.out(), op.viewed);
    device.Run(
        count,
        Copy{{op.shape, op.strides, op.offset}, op.scatter, args.in(0), args.out(), op.scale});
  });
}

Made MakeKernel(Device& device, const ConcatOp& op) {
  const int64_t total = std::accumulate(op.widths.begin(), op.widths.end(), int64_t{0});
  std::vector<View> parts;
  int64_t offset = 0;
  for (const int64_t width : op.widths) {
    parts.push_back({{op.outer, width}, {total, 1}, std::exchange(offset, offset + width)});
  }
  return PlainKernel(op, [&device, parts](const ConcatOp& op, const KernelArgs& args) {
    for (size_t i = 0; i < parts.size(); ++i) {
      device.Run(op.outer * op.widths[i], Copy{parts[i], true, args.in(i), args.out()});
    }
  });
}

Made MakeKernel(Device& device, const GatherOp& op) {
  return PlainKernel(op, [&device](const GatherOp& op, const KernelArgs& args) {
    if (op.backward) device.Zero(args.out(), op.axis.count());
    device.Run(op.axis.outer * op.count * op.axis.inner,
               Gather{op, args.in(0), args.in<int64_t>(1),
                      op.backward ? args.in<int64_t>(2) : nullptr, args.out()});
  });
}

}  // namespace gradwire::cuda
