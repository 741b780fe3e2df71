#include <algorithm>

#include "trainer/backend/cpu/kernels.h"

namespace gradwire::cpu {
namespace {

// Matrix products read the weights where they lie. An inner-product primitive would want its own
// arrangement, and copy them at every step.
class LinearKernel : public Kernel {
 public:
  // oneDNN repacks a product's right side, so the weights go on the left, which gives the output
  // transposed.
  LinearKernel(Device& device, const LinearOp& op) : device_(device), op_(op) {
    const Desc transposed = Describe({op.out, op.rows}, Tag::ab);
    product_ = MakeProduct(device, Describe({op.out, op.in}, Tag::ab),
                           Describe({op.in, op.rows}, Tag::ba), transposed);
    transpose_ = MakeReorder(device, transposed, Describe({op.out, op.rows}, Tag::ba));
    output_floats_ = FloatsOf(transposed);
  }

  Needs needs() const override {
    return {.scratch = output_floats_ + std::max(product_.scratch(), transpose_.scratch())};
  }

  void Forward(const KernelArgs& args) override {
    float *transposed = args.scratch, *scratch = transposed + output_floats_;
    product_.Run({{DNNL_ARG_SRC, args.inputs[1]},
                  {DNNL_ARG_WEIGHTS, args.inputs[0]},
                  {DNNL_ARG_DST, transposed}},
                 scratch);
    transpose_.Run({{DNNL_ARG_FROM, transposed}, {DNNL_ARG_TO, args.output}}, scratch);
    for (int64_t row = 0; row < op_.rows && op_.has_bias; ++row) {
      float* y = args.output + row * op_.out;
      std::transform(y, y + op_.out, args.inputs[2], y, std::plus<>());
    }
  }

  void Backward(const KernelArgs& args) override {
    const auto [rows, in, out, has_bias] = op_;
    const float* gradient = args.output_gradient;
    if (float* dx = args.input_gradients[0]) {
      Check(dnnl_sgemm('N', 'N', rows, in, out, 1, gradient, out, args.inputs[1], in, 0, dx, in));
    }
    Check(dnnl_sgemm('T', 'N', out, in, rows, 1, gradient, out, args.inputs[0], in, 0,
                     args.input_gradients[1], in));
    if (!has_bias) return;
    float* bias = args.input_gradients[2];
    std::copy_n(gradient, out, bias);
    for (int64_t row = 1; row < rows; ++row) {
      std::transform(bias, bias + out, gradient + row * out, bias, std::plus<>());
    }
  }

 private:
  void Check(dnnl_status_t status) {
    if (status == dnnl_success) return;
    device_.status.Update(absl::InternalError(absl::StrCat("oneDNN: sgemm has status ", status)));
  }

  Device& device_;
  const LinearOp op_;
  Primitive product_, transpose_;
  size_t output_floats_ = 0;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(Device& device, const LinearOp& op, const KernelSpec&) {
  return std::make_unique<LinearKernel>(device, op);
}

}  // namespace gradwire::cpu
