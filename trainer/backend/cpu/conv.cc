#include <algorithm>

#include "trainer/backend/cpu/kernels.h"

namespace gradwire::cpu {
namespace {

// Activations are channels-last. Each pass gets the weights in the arrangement that it likes best.
class ConvKernel : public Kernel {
 public:
  ConvKernel(Device& device, const ConvOp& op, const KernelSpec& spec) : has_bias_(op.has_bias) {
    const Dims x = {op.batch, op.in_channels, op.height.in, op.width.in};
    const Dims weights = {op.out_channels, op.in_channels, op.height.kernel, op.width.kernel};
    const Dims y = {op.batch, op.out_channels, op.height.out, op.width.out};
    const Desc source = Describe(x, kChannelsLast), plain_weights = Describe(weights, Tag::oihw);
    const Desc bias = op.has_bias ? Describe({op.out_channels}, Tag::x) : Desc();
    conv_ = MakeConv(device,
                     {source, Describe(weights, Tag::any), bias, Describe(y, kChannelsLast),
                      Window(op.height, op.width)},
                     spec.wants_input_gradient);

    const auto arrange = [&](const Desc& desc) {
      weight_floats_ = std::max(weight_floats_, FloatsOf(desc));
      return desc;
    };
    to_forward_weights_ =
        MakeReorder(device, plain_weights, arrange(conv_.forward.Expects(DNNL_ARG_WEIGHTS)));
    from_weight_gradient_ = MakeReorder(
        device, arrange(conv_.backward_weights.Expects(DNNL_ARG_DIFF_WEIGHTS)), plain_weights);
    if (conv_.backward_data) {
      to_backward_weights_ = MakeReorder(device, plain_weights,
                                         arrange(conv_.backward_data.Expects(DNNL_ARG_WEIGHTS)));
    }
    if (spec.input_layout != kChannelsLast && op.in_channels > 1) {
      source_floats_ = FloatsOf(source);
      to_source_ = MakeReorder(device, Describe(x, spec.input_layout), source);
      from_source_ = MakeReorder(device, source, Describe(x, spec.input_layout));
    }
  }

  Needs needs() const override {
    size_t scratch = 0;
    for (const Primitive* primitive :
         {&conv_.forward, &conv_.backward_data, &conv_.backward_weights, &to_forward_weights_,
          &to_backward_weights_, &from_weight_gradient_, &to_source_, &from_source_}) {
      scratch = std::max(scratch, primitive->scratch());
    }
    return {kChannelsLast, source_floats_, weight_floats_ + scratch};
  }

  void Forward(const KernelArgs& args) override {
    float *weights = args.scratch, *scratch = weights + weight_floats_;
    if (to_source_)
      to_source_.Run({{DNNL_ARG_FROM, args.inputs[0]}, {DNNL_ARG_TO, args.saved}}, scratch);
    to_forward_weights_.Run({{DNNL_ARG_FROM, args.inputs[1]}, {DNNL_ARG_TO, weights}}, scratch);
    conv_.forward.Run({{DNNL_ARG_SRC, Source(args)},
                       {DNNL_ARG_WEIGHTS, weights},
                       {DNNL_ARG_BIAS, has_bias_ ? args.inputs[2] : nullptr},
                       {DNNL_ARG_DST, args.output}},
                      scratch);
  }

  void Backward(const KernelArgs& args) override {
    float *weights = args.scratch, *scratch = weights + weight_floats_;
    conv_.backward_weights.Run(
        {{DNNL_ARG_SRC, Source(args)},
         {DNNL_ARG_DIFF_DST, args.output_gradient},
         {DNNL_ARG_DIFF_WEIGHTS, weights},
         {DNNL_ARG_DIFF_BIAS, has_bias_ ? args.input_gradients[2] : nullptr}},
        scratch);
    from_weight_gradient_.Run({{DNNL_ARG_FROM, weights}, {DNNL_ARG_TO, args.input_gradients[1]}},
                              scratch);
    float* gradient = args.input_gradients[0];
    if (gradient == nullptr) return;

    // The rearranged source has had its last use, so its gradient can take its place.
    to_backward_weights_.Run({{DNNL_ARG_FROM, args.inputs[1]}, {DNNL_ARG_TO, weights}}, scratch);
    conv_.backward_data.Run({{DNNL_ARG_DIFF_DST, args.output_gradient},
                             {DNNL_ARG_WEIGHTS, weights},
                             {DNNL_ARG_DIFF_SRC, from_source_ ? args.saved : gradient}},
                            scratch);
    if (from_source_)
      from_source_.Run({{DNNL_ARG_FROM, args.saved}, {DNNL_ARG_TO, gradient}}, scratch);
  }

 private:
  const float* Source(const KernelArgs& args) const {
    return to_source_ ? args.saved : args.inputs[0];
  }

  const bool has_bias_;
  Differentiable conv_;
  Primitive to_forward_weights_, to_backward_weights_, from_weight_gradient_;
  // Empty if the input is channels-last already.
  Primitive to_source_, from_source_;
  size_t weight_floats_ = 0;
  size_t source_floats_ = 0;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(Device& device, const ConvOp& op, const KernelSpec& spec) {
  return std::make_unique<ConvKernel>(device, op, spec);
}

}  // namespace gradwire::cpu
