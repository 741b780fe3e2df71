#include "trainer/backend/reference/kernels.h"
#include "trainer/ops/moves.h"

namespace gradwire::reference {

void Run(const UnaryOp& op, const KernelArgs& args) {
  for (int64_t i = 0; i < op.count; ++i) {
    args.out()[i] = op.backward ? op.function.Back<double>(args.in(0)[i], args.in(1)[i])
                                : op.function.Of<double>(args.in(0)[i]);
  }
}

void Run(const BinaryOp& op, const KernelArgs& args) {
  const int64_t width = op.shape.back(), rows = ElementCount(op.shape) / width;
  for (int64_t row = 0; row < rows; ++row) {
    const float* a = args.in(0) + RowOffset(op.shape, op.a_strides, row);
    const float* b = args.in(1) + RowOffset(op.shape, op.b_strides, row);
    for (int64_t i = 0; i < width; ++i) {
      const float y =
          Combine(op.arithmetic, a[i * op.a_strides.back()], b[i * op.b_strides.back()]);
      args.out()[row * width + i] = op.relu && y <= 0 ? 0 : y;
    }
  }
}

void Run(const DropoutOp& op, const KernelArgs& args) {
  const uint64_t key = RandomAt(args.step.key, op.key);
  const int64_t first = op.batched ? args.step.first : 0;
  for (int64_t i = 0; i < op.axis.count(); ++i) {
    args.out()[i] = args.in(0)[i] * DropoutFactor(key, op.ratio, op.axis, first, i);
  }
}

}  // namespace gradwire::reference
