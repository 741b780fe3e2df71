#include "trainer/ops/moves.h"

#include "trainer/backend/reference/kernels.h"

namespace gradwire::reference {

void Run(const SumOp& op, const KernelArgs& args) {
  const auto [outer, size, inner] = op.axis;
  for (int64_t y = 0; y < outer * inner; ++y) {
    double sum = 0;
    for (int64_t i = 0; i < size; ++i)
      sum += args.in(0)[(y / inner * size + i) * inner + y % inner];
    args.out()[y] = sum * op.scale;
  }
}

void Run(const CopyOp& op, const KernelArgs& args) { Copy(op, args.in(0), args.out()); }

// The rounding is left to the conversion that follows every kernel here.
void Run(const RoundOp& op, const KernelArgs& args) {
  for (size_t i = 0; i < op.counts.size(); ++i) std::copy_n(args.in(i), op.counts[i], args.out(i));
}

void Run(const ConcatOp& op, const KernelArgs& args) { Concat(op, args.inputs, args.out()); }

void Run(const GatherOp& op, const KernelArgs& args) {
  const int64_t* ids = args.in<int64_t>(1);
  if (!op.backward) return Gather(op, args.in(0), ids, args.out());
  const auto [outer, size, inner] = op.axis;
  std::fill_n(args.out(), op.axis.count(), 0.0f);
  for (int64_t row = 0; row < outer * op.count; ++row) {
    float* dx = args.out() + (row / op.count * size + ids[row % op.count]) * inner;
    std::transform(dx, dx + inner, args.in(0) + row * inner, dx, std::plus<>());
  }
}

}  // namespace gradwire::reference
