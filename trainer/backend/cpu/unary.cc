// The operators that have one input and no weights.

#include <algorithm>

#include "trainer/backend/cpu/kernels.h"

namespace gradwire::cpu {
namespace {

// A NaN passes through, so that a run that has diverged shows it.
class ReluKernel : public Kernel {
 public:
  ReluKernel(int64_t count, Layout layout) : count_(count), layout_(layout) {}

  Needs needs() const override { return {layout_}; }

  void Forward(const KernelArgs& args) override {
    Gate(args.inputs[0], args.inputs[0], args.output);
  }

  void Backward(const KernelArgs& args) override {
    Gate(args.inputs[0], args.output_gradient, args.input_gradients[0]);
  }

 private:
  void Gate(const float* x, const float* in, float* out) const {
    const int64_t count = count_;
#pragma omp parallel for simd if (parallel : count > (1 << 15))
    for (int64_t i = 0; i < count; ++i) {
      const float value = in[i];
      out[i] = x[i] <= 0 ? 0 : value;
    }
  }

  const int64_t count_;
  const Layout layout_;
};

class MaxPoolKernel : public Kernel {
 public:
  MaxPoolKernel(Device& device, const MaxPoolOp& op, Layout layout)
      : layout_(layout),
        pool_(MakeMaxPool(device,
                          Describe({op.batch, op.channels, op.height.in, op.width.in}, layout),
                          Describe({op.batch, op.channels, op.height.out, op.width.out}, layout),
                          Window(op.height, op.width))) {}

  Needs needs() const override {
    return {layout_, FloatsOf(pool_.forward.Expects(DNNL_ARG_WORKSPACE)),
            std::max(pool_.forward.scratch(), pool_.backward_data.scratch())};
  }

  void Forward(const KernelArgs& args) override {
    pool_.forward.Run({{DNNL_ARG_SRC, args.inputs[0]},
                       {DNNL_ARG_DST, args.output},
                       {DNNL_ARG_WORKSPACE, args.saved}},
                      args.scratch);
  }

  void Backward(const KernelArgs& args) override {
    pool_.backward_data.Run({{DNNL_ARG_DIFF_DST, args.output_gradient},
                             {DNNL_ARG_DIFF_SRC, args.input_gradients[0]},
                             {DNNL_ARG_WORKSPACE, args.saved}},
                            args.scratch);
  }

 private:
  const Layout layout_;
  Differentiable pool_;
};

// From channels-last.
class FlattenKernel : public Kernel {
 public:
  FlattenKernel(Device& device, const FlattenOp& op) {
    const Dims dims = {op.batch, op.channels, op.spatial};
    forward_ = MakeReorder(device, Describe(dims, Tag::nwc), Describe(dims, Tag::ncw));
    backward_ = MakeReorder(device, Describe(dims, Tag::ncw), Describe(dims, Tag::nwc));
  }

  Needs needs() const override {
    return {.scratch = std::max(forward_.scratch(), backward_.scratch())};
  }

  void Forward(const KernelArgs& args) override {
    forward_.Run({{DNNL_ARG_FROM, args.inputs[0]}, {DNNL_ARG_TO, args.output}}, args.scratch);
  }

  void Backward(const KernelArgs& args) override {
    backward_.Run({{DNNL_ARG_FROM, args.output_gradient}, {DNNL_ARG_TO, args.input_gradients[0]}},
                  args.scratch);
  }

 private:
  Primitive forward_, backward_;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(Device&, const ReluOp& op, const KernelSpec& spec) {
  return std::make_unique<ReluKernel>(op.count, spec.input_layout);
}

std::unique_ptr<Kernel> MakeKernel(Device& device, const MaxPoolOp& op, const KernelSpec& spec) {
  return std::make_unique<MaxPoolKernel>(device, op, spec.input_layout);
}

std::unique_ptr<Kernel> MakeKernel(Device& device, const FlattenOp& op, const KernelSpec&) {
  return std::make_unique<FlattenKernel>(device, op);
}

}  // namespace gradwire::cpu
