#include "trainer/backend/cpu/kernels.h"
#include "trainer/backend/cpu/loops.h"

namespace gradwire::cpu {

std::unique_ptr<Kernel> MakeKernel(Device& device, const MaxPoolOp& op) {
  if (!op.backward) {
    return PrimitiveKernel(MakeMaxPool(device, op), {DNNL_ARG_SRC},
                           {DNNL_ARG_DST, DNNL_ARG_WORKSPACE});
  }
  return PrimitiveKernel(MakeMaxPool(device, op),
                         {DNNL_ARG_DIFF_DST, kNoSlot, kNoSlot, DNNL_ARG_WORKSPACE},
                         {DNNL_ARG_DIFF_SRC});
}

// oneDNN's divisor counts a window's reach past the padding, and ONNX's does not. So each thread
// runs the plain loops on some of the images.
std::unique_ptr<Kernel> MakeKernel(Device&, const AveragePoolOp& op) {
  return PlainKernel(op, [](const AveragePoolOp& op, const KernelArgs& args) {
    const auto& [batch, channels, height, width] = op.pooling;
    const int64_t x = height.in * width.in * channels, y = height.out * width.out * channels;
    ForRanges(batch, x, [&](int64_t begin, int64_t end) {
      AveragePoolOp part = op;
      part.pooling.batch = end - begin;
      reference::Run(part, {{args.in(0) + begin * (op.backward ? y : x)},
                            {args.out() + begin * (op.backward ? x : y)}});
    });
  });
}

}  // namespace gradwire::cpu
