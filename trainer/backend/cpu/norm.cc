#include "trainer/backend/cpu/kernels.h"
#include "trainer/backend/cpu/loops.h"

namespace gradwire::cpu {

std::unique_ptr<Kernel> MakeFloatKernel(Device&, const NormalizeOp& op) {
  return PlainKernel(op, [](const NormalizeOp& op, const KernelArgs& args) {
    ForRanges(op.rows, op.width, [&](int64_t begin, int64_t end) {
      const int64_t first = begin * op.width;
      reference::Run(
          NormalizeOp{end - begin, op.width, op.epsilon, op.backward},
          {{args.in(0) + first, args.in(op.backward ? 1 : 0) + first}, {args.out() + first}});
    });
  });
}

std::unique_ptr<Kernel> MakeFloatKernel(Device& device, const SoftmaxOp& op) {
  if (!op.backward) return PrimitiveKernel(MakeSoftmax(device, op), {DNNL_ARG_SRC}, {DNNL_ARG_DST});
  return PrimitiveKernel(MakeSoftmax(device, op), {DNNL_ARG_DIFF_DST, DNNL_ARG_DST},
                         {DNNL_ARG_DIFF_SRC});
}

}  // namespace gradwire::cpu
