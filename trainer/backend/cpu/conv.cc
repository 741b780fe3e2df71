#include <algorithm>

#include "trainer/backend/cpu/kernels.h"
#include "trainer/backend/cpu/narrow_conv.h"
#include "trainer/backend/cpu/sparse_conv.h"

namespace gradwire::cpu {
namespace {

// Each pass has the weights, or their gradient, in the arrangement that it likes best.
class ConvKernel : public Kernel {
 public:
  ConvKernel(Device& device, const ConvOp& op, DType factors, DType result)
      : op_(op), sparse_scratch_(factors == DType::kFloat32 ? SparseConvScratch(op) : 0) {
    Dims sizes = {op.out_channels / op.groups, op.in_channels / op.groups, op.height.kernel,
                  op.width.kernel};
    if (op.groups > 1) sizes.insert(sizes.begin(), op.groups);
    const bool writes = op.pass == ConvOp::kWeights;
    const Desc plain =
        Describe(sizes, op.groups > 1 ? Tag::goihw : Tag::oihw, writes ? result : factors);
    conv_ = MakeConv(device, op, sizes, factors, result);
    const Desc arranged = conv_.Expects(writes ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS);
    reorder_ = writes ? MakeReorder(device, arranged, plain) : MakeReorder(device, plain, arranged);
    weight_floats_ = FloatsOf(arranged);
  }

  Needs needs() const override {
    return {
        std::max(sparse_scratch_, weight_floats_ + std::max(conv_.scratch(), reorder_.scratch()))};
  }

  Implementation implementation() const override { return {conv_.name()}; }

  void Run(const KernelArgs& args) override {
    if (sparse_scratch_ > 0 && RunSparseConv(op_, args)) return;
    float *weights = args.scratch, *scratch = weights + weight_floats_;
    if (op_.pass == ConvOp::kWeights) {
      conv_.Run({{DNNL_ARG_DIFF_DST, args.in(0)},
                 {DNNL_ARG_SRC, args.in(1)},
                 {DNNL_ARG_DIFF_WEIGHTS, weights}},
                scratch);
      return reorder_.Run({{DNNL_ARG_FROM, weights}, {DNNL_ARG_TO, args.out()}}, scratch);
    }
    reorder_.Run({{DNNL_ARG_FROM, args.in(1)}, {DNNL_ARG_TO, weights}}, scratch);
    const bool forward = op_.pass == ConvOp::kForward;
    conv_.Run({{forward ? DNNL_ARG_SRC : DNNL_ARG_DIFF_DST, args.in(0)},
               {DNNL_ARG_WEIGHTS, weights},
               {DNNL_ARG_BIAS, op_.has_bias ? args.in(2) : nullptr},
               {forward ? DNNL_ARG_DST : DNNL_ARG_DIFF_SRC, args.out()}},
              scratch);
  }

 private:
  const ConvOp op_;
  const size_t sparse_scratch_;
  Primitive conv_, reorder_;
  size_t weight_floats_ = 0;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(Device& device, const ConvOp& op, const Signature& signature) {
  if (signature.inputs[0].type == DType::kBFloat16 && HasBFloat16()) {
    return std::make_unique<ConvKernel>(device, op, DType::kBFloat16, signature.outputs[0].type);
  }
  std::unique_ptr<Kernel> kernel = MakeNarrowConv(op);
  if (!kernel) kernel = std::make_unique<ConvKernel>(device, op, DType::kFloat32, DType::kFloat32);
  return InFloat32(std::move(kernel), signature);
}

}  // namespace gradwire::cpu
