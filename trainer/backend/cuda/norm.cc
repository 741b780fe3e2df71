// The operators that reduce each line, and then go over it again: layer normalization, softmax and
// the losses.

#include "trainer/backend/cuda/kernels.h"
#include "trainer/backend/cuda/tiling.h"

namespace gradwire::cuda {
namespace {

// The lines along a tensor's middle axis. The scratch memory holds the results of two reductions.
class LineWork {
 public:
  LineWork(Device& device, Around axis)
      : device_(device), axis_(axis), reduction_(axis), tiling_(TilingOf(axis, 1)) {}

  Kernel::Needs needs() const { return {reduction_.scratch() + 2 * ResultFloats()}; }

  // `place` is 0 or 1.
  ChannelSums Reduce(const Terms& terms, const KernelArgs& args, int place) const {
    double* results =
        reinterpret_cast<double*>(args.scratch + reduction_.scratch() + place * ResultFloats());
    reduction_.Run(device_, terms, PairSink{axis_.inner, results}, args,
                   terms.kind == Terms::kLargest);
    return {results, axis_.inner};
  }

  template <typename Body>
  void Map(const Body& body, const KernelArgs& args) const {
    device_.Run(Tiled<Body>{tiling_, body}, args.signature->bytes());
  }

 private:
  size_t ResultFloats() const {
    return Contents(2 * axis_.outer * axis_.inner, DType::kFloat64).floats();
  }

  Device& device_;
  Around axis_;
  Reduction reduction_;
  Tiling tiling_;
};

}  // namespace

Made MakeKernel(Device& device, const NormalizeOp& op, const Signature&) {
  const LineWork lines(device, {op.rows, op.width});
  const auto run = [lines](const NormalizeOp& op, const KernelArgs& args) {
    Normalize body{.op = op, .x = InputOf(args, op.backward ? 1 : 0), .out = OutputOf(args)};
    body.sums = lines.Reduce({Terms::kSums, body.x, body.x}, args, 0);
    if (op.backward) {
      body.dy = InputOf(args, 0);
      body.dy_sums = lines.Reduce({Terms::kSums, body.dy, body.x}, args, 1);
    }
    lines.Map(body, args);
  };
  return PlainKernel(op, run, lines.needs());
}

Made MakeKernel(Device& device, const SoftmaxOp& op, const Signature&) {
  const LineWork lines(device, op.axis);
  const auto run = [lines](const SoftmaxOp& op, const KernelArgs& args) {
    Softmax body{.op = op, .v = InputOf(args, op.backward ? 1 : 0), .out = OutputOf(args)};
    if (op.backward) {
      body.dy = InputOf(args, 0);
      body.sums = lines.Reduce({Terms::kSums, body.dy, body.v}, args, 0);
    } else {
      body.largest = lines.Reduce({Terms::kLargest, body.v, body.v}, args, 0);
      body.sums = lines.Reduce({Terms::kExponentials, body.v, body.v, body.largest}, args, 1);
    }
    lines.Map(body, args);
  };
  return PlainKernel(op, run, lines.needs());
}

Made MakeKernel(Device& device, const LossOp& op, const Signature&) {
  const LineWork lines(device, {op.rows, op.width});
  const auto run = [lines](const LossOp& op, const KernelArgs& args) {
    const bool classes = op.loss == Loss::kCrossEntropy;
    const Input x = InputOf(args, 0), other = InputOf(args, classes ? 2 : 1);
    const ChannelSums rows =
        lines.Reduce({classes ? Terms::kLargest : Terms::kLosses, x, other, {}, op.loss}, args, 0);
    lines.Map(RowLoss{op, 1.0 / args.step.global_rows, x, other, args.in<int64_t>(1), rows,
                      args.out<double>(), OutputOf(args, 1)},
              args);
  };
  return PlainKernel(op, run, lines.needs());
}

}  // namespace gradwire::cuda
