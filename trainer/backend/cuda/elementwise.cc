#include "common/tensor/shape.h"
#include "trainer/backend/cuda/kernels.h"

namespace gradwire::cuda {
namespace {

void RunUnary(Device& device, const UnaryOp& op, Input in, Input v, Output out) {
  const Contents first(op.count, in.type), second(v ? op.count : 0, v.type),
      result(op.count, out.type);
  WithAccess(op.count, {first, second, result}, [&]<typename Access>(Access) {
    device.Run(Each<Unary<Access>>{op.count / Access::kWidth, {op.function, in, v, out}},
               first.bytes() + second.bytes() + result.bytes());
  });
}

// Of an operand with these strides.
int64_t CountOf(const Sizes& shape, const Sizes& strides) {
  int64_t count = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) count *= strides[axis] == 0 ? 1 : shape[axis];
  return count;
}

void RunBinary(Device& device, const BinaryOp& op, std::optional<Function> activation, Input a,
               Input b, Output out) {
  const Contents first(CountOf(op.shape, op.a_strides), a.type),
      second(CountOf(op.shape, op.b_strides), b.type);
  const Contents result(ElementCount(op.shape), out.type);
  WithAccess(op.shape.back(), {first, second, result}, [&]<typename Access>(Access) {
    const Binary<Access> body{
        op.arithmetic, {op.shape, op.a_strides}, {op.shape, op.b_strides},       a, b,
        out,           activation.has_value(),   activation.value_or(Function())};
    device.Run(Each<Binary<Access>>{result.count / Access::kWidth, body},
               first.bytes() + second.bytes() + result.bytes());
  });
}

}  // namespace

void RunEpilogue(Device& device, const Epilogue& epilogue, Input in, Output out) {
  const auto& [rows, width, bias, activation] = epilogue;
  const int64_t count = rows * width;
  if (bias != nullptr) {
    RunBinary(device, {Arithmetic::kAdd, {rows, width}, {width, 1}, {0, 1}}, activation, in, {bias},
              out);
  } else if (activation) {
    RunUnary(device, {*activation, count}, in, {}, out);
  } else if (in.data != out.data) {
    RunCopy(device, {{count}, {1}}, in, out);
  }
}

Made MakeKernel(Device& device, const UnaryOp& op, const Signature&) {
  return PlainKernel(op, [&device](const UnaryOp& op, const KernelArgs& args) {
    RunUnary(device, op, InputOf(args, 0), op.backward ? InputOf(args, 1) : Input(),
             OutputOf(args));
  });
}

Made MakeKernel(Device& device, const BinaryOp& op, const Signature&) {
  return PlainKernel(op, [&device](const BinaryOp& op, const KernelArgs& args) {
    RunBinary(device, op, op.relu ? std::optional(Function{Function::kRelu}) : std::nullopt,
              InputOf(args, 0), InputOf(args, 1), OutputOf(args));
  });
}

Made MakeKernel(Device& device, const DropoutOp& op, const Signature&) {
  return PlainKernel(op, [&device](const DropoutOp& op, const KernelArgs& args) {
    const Dropout body{RandomAt(args.step.key, op.key),
                       op.ratio,
                       {op.axis.outer, op.axis.size, op.axis.inner},
                       op.batched ? args.step.first : 0,
                       InputOf(args, 0),
                       OutputOf(args)};
    device.Run(Each<Dropout>{op.axis.count(), body}, args.signature->bytes());
  });
}

}  // namespace gradwire::cuda
