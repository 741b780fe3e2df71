#include <algorithm>

#include "trainer/backend/cpu/kernels.h"

namespace gradwire::cpu {
namespace {

// A matrix product reads the weights where they lie. An inner-product primitive would want its own
// arrangement, and copy them at every step.
class LinearKernel : public Kernel {
 public:
  LinearKernel(Device& device, const LinearOp& op) : device_(device), op_(op) {}

  void Forward(const KernelArgs& args) override {
    const auto [rows, in, out, has_bias] = op_;
    for (int64_t row = 0; row < rows && has_bias; ++row) {
      std::copy_n(args.inputs[2], out, args.output + row * out);
    }
    Check(dnnl_sgemm('N', 'T', rows, out, in, 1, args.inputs[0], in, args.inputs[1], in,
                     has_bias ? 1 : 0, args.output, out));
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
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(Device& device, const LinearOp& op, const KernelSpec&) {
  return std::make_unique<LinearKernel>(device, op);
}

}  // namespace gradwire::cpu
