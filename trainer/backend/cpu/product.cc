// Matrix products read the weights where they lie. An inner-product primitive would want its own
// arrangement, and copy them at every step.

#include <algorithm>

#include "trainer/backend/cpu/kernels.h"
#include "trainer/backend/cpu/loops.h"

namespace gradwire::cpu {
namespace {

void AddBias(const ProductOp& op, const KernelArgs& args) {
  if (!op.has_bias) return;
  ForRanges(op.batches * op.m, op.n, [&](int64_t begin, int64_t end) {
    for (float* y = args.out() + begin * op.n; y < args.out() + end * op.n; y += op.n) {
      std::transform(y, y + op.n, args.in(2), y, std::plus<>());
    }
  });
}

Desc Matrices(int64_t batches, int64_t rows, int64_t columns, bool transposed, DType type) {
  return Describe({batches, rows, columns}, transposed ? Tag::acb : Tag::abc, type);
}

// oneDNN repacks a product's right side. So a layer's weights, when they are the larger operand, go
// on the left, which gives the output transposed.
std::unique_ptr<Kernel> MakeSwapped(Device& device, const ProductOp& op, DType type) {
  const Desc transposed = Describe({op.n, op.m}, Tag::ab);
  Primitive product = MakeProduct(device, Describe({op.n, op.k}, Tag::ab, type),
                                  Describe({op.k, op.m}, Tag::ba, type), transposed);
  Primitive transpose = MakeReorder(device, transposed, Describe({op.n, op.m}, Tag::ba));
  const size_t floats = FloatsOf(transposed);
  const Kernel::Needs needs{floats + std::max(product.scratch(), transpose.scratch())};
  const auto run = [=](const ProductOp& op, const KernelArgs& args) mutable {
    product.Run(
        {{DNNL_ARG_SRC, args.in(1)}, {DNNL_ARG_WEIGHTS, args.in(0)}, {DNNL_ARG_DST, args.scratch}},
        args.scratch + floats);
    transpose.Run({{DNNL_ARG_FROM, args.scratch}, {DNNL_ARG_TO, args.out()}},
                  args.scratch + floats);
    AddBias(op, args);
  };
  return PlainKernel(op, run, needs, {product.name()});
}

std::unique_ptr<Kernel> MakeBatched(Device& device, const ProductOp& op, DType type) {
  Primitive product = MakeProduct(device, Matrices(op.batches, op.m, op.k, op.transpose_a, type),
                                  Matrices(op.batches, op.k, op.n, op.transpose_b, type),
                                  Matrices(op.batches, op.m, op.n, false, DType::kFloat32));
  const auto run = [=](const ProductOp& op, const KernelArgs& args) mutable {
    product.Run(
        {{DNNL_ARG_SRC, args.in(0)}, {DNNL_ARG_WEIGHTS, args.in(1)}, {DNNL_ARG_DST, args.out()}},
        args.scratch);
    AddBias(op, args);
  };
  return PlainKernel(op, run, {product.scratch()}, {product.name()});
}

// The factors have the type `type`, and the result is float32, before any activation.
std::unique_ptr<Kernel> MakeLinear(Device& device, const ProductOp& op, DType type) {
  if (op.batches == 1 && op.transpose_b && !op.transpose_a && op.n > op.m)
    return MakeSwapped(device, op, type);
  if (op.batches > 1 || type == DType::kBFloat16) return MakeBatched(device, op, type);
  return PlainKernel(op, [&device](const ProductOp& op, const KernelArgs& args) {
    const dnnl_status_t status =
        dnnl_sgemm(op.transpose_a ? 'T' : 'N', op.transpose_b ? 'T' : 'N', op.m, op.n, op.k, 1,
                   args.in(0), op.transpose_a ? op.m : op.k, args.in(1),
                   op.transpose_b ? op.k : op.n, 0, args.out(), op.n);
    if (status != dnnl_success) {
      device.status.Update(absl::InternalError(absl::StrCat("oneDNN: sgemm has status ", status)));
    }
    AddBias(op, args);
  });
}

// Applies the activation where `linear` has left its result.
std::unique_ptr<Kernel> WithActivation(Device& device, const ProductOp& op,
                                       Function activation_function,
                                       const std::shared_ptr<Kernel>& linear) {
  const int64_t count = op.batches * op.m * op.n;
  const Signature floats{{count}, {count}};
  const std::shared_ptr<Kernel> activation =
      MakeKernel(device, UnaryOp{activation_function, count}, floats);
  const auto run = [=](const ProductOp&, const KernelArgs& args) {
    linear->Run(args);
    activation->Run({{args.out()}, args.outputs, args.scratch, args.step, &floats});
  };
  return PlainKernel(op, run, {std::max(linear->needs().scratch, activation->needs().scratch)},
                     linear->implementation());
}

}  // namespace

std::unique_ptr<Kernel> MakeKernel(Device& device, const ProductOp& op,
                                   const Signature& signature) {
  Signature taken = Widened(signature);
  if (HasBFloat16()) taken.inputs = signature.inputs;
  std::unique_ptr<Kernel> kernel = MakeLinear(device, op, taken.inputs[0].type);
  if (op.activation) kernel = WithActivation(device, op, *op.activation, std::move(kernel));
  return Converting(std::move(kernel), taken, signature, ConvertInParallel);
}

}  // namespace gradwire::cpu
