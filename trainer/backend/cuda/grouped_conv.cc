#include "trainer/backend/cuda/kernels.h"
#include "trainer/backend/cuda/tiling.h"

namespace gradwire::cuda {
namespace {

constexpr char kName[] = "a grouped convolution";

int64_t DivideUp(int64_t a, int64_t b) { return (a - 1) / b + 1; }

// A view of the stored weights as [taps, the channels that a group reads, all that are written].
CopyOp ByTap(const ConvOp& op) {
  const int64_t taps = op.height.kernel * op.width.kernel;
  const int64_t ins = op.in_channels / op.groups, outs = op.out_channels / op.groups;
  if (op.pass == ConvOp::kData)
    return {{taps, outs, op.groups, ins}, {1, ins * taps, outs * ins * taps, taps}};
  return {.shape = {taps, ins, op.out_channels},
          .strides = {1, taps, ins * taps},
          .scatter = op.pass == ConvOp::kWeights};
}

// Its scratch memory holds the weights by tap.
Made MakeImageKernel(Device& device, const ConvOp& op, const Signature& signature) {
  const auto run = [&device, by_tap = ByTap(op)](const ConvOp& op, const KernelArgs& args) {
    const bool back = op.pass == ConvOp::kData;
    const int64_t ins = back ? op.out_channels : op.in_channels;
    const int64_t outs = back ? op.in_channels : op.out_channels;
    const Links::Axis height(op.height, back), width(op.width, back);
    const int64_t rows = op.batch * height.own, tiles = DivideUp(width.own.value(), 4);
    RunCopy(device, by_tap, InputOf(args, 1), {args.scratch});
    const GroupedConv body{
        height,     width,        outs / 4,         tiles, ins, ins / op.groups, outs / op.groups,
        args.in(0), args.scratch, args.out<float>()};
    device.Run(Each<GroupedConv>{rows * tiles * outs / 4, body}, args.signature->bytes());
    if (op.pass == ConvOp::kForward && op.has_bias)
      RunEpilogue(device, {rows * width.own, outs, args.in(2)}, {body.out}, OutputOf(args));
  };
  return PlainKernel(op, run, {AlignedCount(signature.inputs[1].count)}, {kName});
}

// Its scratch memory holds the reduction's own, the gradient by tap, and each part's gradient.
Made MakeWeightKernel(Device& device, const ConvOp& op, const Signature& signature) {
  // Enough to fill a large GPU.
  constexpr int64_t kCalls = 256 << 10;
  const int64_t count = signature.outputs[0].count, rows = op.batch * op.height.out;
  const int64_t part_rows = DivideUp(rows, DivideUp(kCalls, count / 16));
  const int64_t parts = DivideUp(rows, part_rows);
  const Reduction reduction({1, parts, count}, 4);
  const auto run = [=, &device, by_tap = ByTap(op)](const ConvOp& op, const KernelArgs& args) {
    float* const gradient = args.scratch + reduction.scratch();
    float* const partials = gradient + count;
    const GroupedConvWeights body{op,
                                  op.out_channels / 4,
                                  op.in_channels / op.groups / 4,
                                  op.out_channels / op.groups,
                                  op.height.kernel * op.width.kernel,
                                  op.width.kernel,
                                  op.height.out,
                                  part_rows,
                                  args.in(0),
                                  args.in(1),
                                  partials};
    // The reduction counts the operator's own bytes.
    device.Run(Each<GroupedConvWeights>{parts * count / 16, body},
               2 * parts * count * sizeof(float));
    reduction.Run(device, Powers<Uniform<float>>{{partials}}, PairSink{count, nullptr, {gradient}},
                  args);
    RunCopy(device, by_tap, {gradient}, OutputOf(args));
  };
  return PlainKernel(op, run, {reduction.scratch() + (1 + parts) * count}, {kName});
}

}  // namespace

Made MakeGroupedConv(Device& device, const ConvOp& op, const Signature& signature) {
  return (op.pass == ConvOp::kWeights ? MakeWeightKernel : MakeImageKernel)(device, op, signature);
}

}  // namespace gradwire::cuda
