#include "trainer/backend/cpu/onednn.h"

namespace gradwire::cpu {
namespace {

constexpr auto kTraining = dnnl::prop_kind::forward_training;
constexpr auto kDirect = dnnl::algorithm::convolution_direct;

// The executor owns the scratch memory, so a step allocates none.
dnnl::primitive_attr Attributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

#if DNNL_VERSION_MAJOR >= 3

template <typename P, typename... Arguments>
typename P::primitive_desc Forward(Device& device, const Arguments&... arguments) {
  return {device.engine, kTraining, arguments..., Attributes()};
}

template <typename P, typename Hint, typename... Arguments>
typename P::primitive_desc Backward(Device& device, const Hint& hint,
                                    const Arguments&... arguments) {
  return {device.engine, arguments..., hint, Attributes()};
}

dnnl::matmul::primitive_desc Product(Device& device, const Desc& a, const Desc& b, const Desc& c) {
  return {device.engine, a, b, c, Attributes()};
}

using SoftmaxForward = dnnl::softmax_forward;
using SoftmaxBackward = dnnl::softmax_backward;

auto EltwiseForward(Device& device, dnnl::algorithm algorithm, const Desc& data) {
  return Forward<dnnl::eltwise_forward>(device, algorithm, data, data, 0.0f, 0.0f);
}

auto EltwiseBackward(Device& device, dnnl::algorithm algorithm, const Desc& data) {
  return Backward<dnnl::eltwise_backward>(device, EltwiseForward(device, algorithm, data),
                                          algorithm, data, data, data, 0.0f, 0.0f);
}

#else

template <typename P, typename... Arguments>
typename P::primitive_desc Forward(Device& device, const Arguments&... arguments) {
  return {typename P::desc(kTraining, arguments...), Attributes(), device.engine};
}

template <typename P, typename Hint, typename... Arguments>
typename P::primitive_desc Backward(Device& device, const Hint& hint,
                                    const Arguments&... arguments) {
  return {typename P::desc(arguments...), Attributes(), device.engine, hint};
}

dnnl::matmul::primitive_desc Product(Device& device, const Desc& a, const Desc& b, const Desc& c) {
  return {dnnl::matmul::desc(a, b, c), Attributes(), device.engine};
}

using SoftmaxForward = dnnl::softmax_v2_forward;
using SoftmaxBackward = dnnl::softmax_v2_backward;

auto EltwiseForward(Device& device, dnnl::algorithm algorithm, const Desc& data) {
  return Forward<dnnl::eltwise_forward>(device, algorithm, data, 0.0f, 0.0f);
}

auto EltwiseBackward(Device& device, dnnl::algorithm algorithm, const Desc& data) {
  return Backward<dnnl::eltwise_backward>(device, EltwiseForward(device, algorithm, data),
                                          algorithm, data, data, 0.0f, 0.0f);
}

#endif

// oneDNN counts a dilation from 0, and has no windows that reach past the padding.
struct Window {
  Window(const Sweep& height, const Sweep& width) {
    for (const Sweep& s : {height, width}) {
      kernel.push_back(s.kernel);
      strides.push_back(s.stride);
      dilation.push_back(s.dilation - 1);
      begin.push_back(s.padding);
      end.push_back(std::max<int64_t>(0, s.Source(s.out - 1, s.kernel - 1) + 1 - s.in));
    }
  }

  Dims kernel, strides, dilation, begin, end;
};

bool HasEmptyWindow(const Sweep& s) {
  for (int64_t out = 0; out < s.out; ++out) {
    bool empty = true;
    for (int64_t tap = 0; tap < s.kernel; ++tap) empty &= !s.Inside(s.Source(out, tap));
    if (empty) return true;
  }
  return false;
}

// With several threads, oneDNN 3.7's "brg" kernels crash on a window that lies all in the padding.
template <typename Descriptor>
Descriptor Safe(const ConvOp& op, Descriptor descriptor) {
  if (!HasEmptyWindow(op.height) && !HasEmptyWindow(op.width)) return descriptor;
  while (std::string_view(descriptor.impl_info_str()).starts_with("brg") && descriptor.next_impl())
    continue;
  return descriptor;
}

}  // namespace

bool HasBFloat16() {
  // An instruction set has the bits of all that it includes.
  constexpr unsigned kNeeded = dnnl_cpu_isa_avx512_core_bf16;
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & kNeeded) == kNeeded;
}

Desc Describe(const Dims& dims, Tag tag, DType type) {
  using enum dnnl::memory::data_type;
  return {dims, type == DType::kBFloat16 ? bf16 : f32, tag};
}

Desc Describe(const Dims& dims, const Dims& strides) {
  return {dims, dnnl::memory::data_type::f32, strides};
}

size_t FloatsOf(const Desc& desc) { return AlignedCount((desc.get_size() + 3) / 4); }

Primitive::Primitive(Device& device, const dnnl::primitive_desc_base& descriptor)
    : device_(&device), descriptor_(descriptor), primitive_(descriptor.get()) {}

Desc Primitive::Expects(int slot) const {
  return device_ ? descriptor_.query_md(dnnl::query::exec_arg_md, slot) : Desc();
}

void Primitive::Run(absl::Span<const Argument> arguments, float* scratch) {
  const auto bind = [&](int slot, const void* data) {
    dnnl::memory& memory = memories_[slot];
    if (!memory) memory = dnnl::memory(Expects(slot), device_->engine, DNNL_MEMORY_NONE);
    memory.set_data_handle(const_cast<void*>(data));
  };
  try {
    for (const Argument& argument : arguments) {
      if (argument.data != nullptr) bind(argument.slot, argument.data);
    }
    bind(DNNL_ARG_SCRATCHPAD, scratch);
    primitive_.execute(device_->stream, memories_);
    device_->stream.wait();
  } catch (const dnnl::error& error) {
    device_->status.Update(absl::InternalError(absl::StrCat("oneDNN: ", error.what())));
  }
}

std::unique_ptr<Kernel> PrimitiveKernel(Primitive primitive, const std::vector<int>& input_slots,
                                        const std::vector<int>& output_slots) {
  const Kernel::Needs needs{primitive.scratch()};
  const std::string name = primitive.name();
  std::vector<Primitive::Argument> arguments;
  arguments.reserve(input_slots.size() + output_slots.size());
  for (const int slot : input_slots) arguments.push_back({slot});
  for (const int slot : output_slots) arguments.push_back({slot});
  auto run = [primitive = std::move(primitive), arguments = std::move(arguments)](
                 size_t inputs, const KernelArgs& args) mutable {
    for (size_t i = 0; i < arguments.size(); ++i) {
      arguments[i].data = i < inputs ? args.inputs[i] : args.outputs[i - inputs];
    }
    primitive.Run(arguments, args.scratch);
  };
  return PlainKernel(input_slots.size(), std::move(run), needs, {name});
}

Primitive MakeReorder(Device& device, const Desc& from, const Desc& to) {
  return {device,
          dnnl::reorder::primitive_desc(device.engine, from, device.engine, to, Attributes())};
}

Primitive MakeProduct(Device& device, const Desc& left, const Desc& right, const Desc& result) {
  return {device, Product(device, left, right, result)};
}

Primitive MakeConv(Device& device, const ConvOp& op, const Dims& weight_sizes, DType factors,
                   DType result) {
  const Window w(op.height, op.width);
  const auto type = [&](ConvOp::Pass writer) { return op.pass == writer ? result : factors; };
  const Dims x_sizes = {op.batch, op.in_channels, op.height.in, op.width.in};
  const Desc x = Describe(x_sizes, Tag::nhwc, type(ConvOp::kData));
  const Desc y = Describe({op.batch, op.out_channels, op.height.out, op.width.out}, Tag::nhwc,
                          type(ConvOp::kForward));
  const Desc weights = Describe(weight_sizes, Tag::any, type(ConvOp::kWeights));
  const Desc bias = op.has_bias ? Describe({op.out_channels}, Tag::x) : Desc();
  const auto forward = Forward<dnnl::convolution_forward>(
      device, kDirect, Describe(x_sizes, Tag::nhwc, factors),
      Describe(weight_sizes, Tag::any, factors), bias, y, w.strides, w.dilation, w.begin, w.end);
  if (op.pass == ConvOp::kData) {
    return {device, Safe(op, Backward<dnnl::convolution_backward_data>(
                                 device, forward, kDirect, x, weights, y, w.strides, w.dilation,
                                 w.begin, w.end))};
  }
  if (op.pass == ConvOp::kWeights) {
    return {device, Safe(op, Backward<dnnl::convolution_backward_weights>(
                                 device, forward, kDirect, x, weights, y, w.strides, w.dilation,
                                 w.begin, w.end))};
  }
  return {device, Safe(op, forward)};
}

Primitive MakeSoftmax(Device& device, const SoftmaxOp& op) {
  const auto algorithm = op.log ? dnnl::algorithm::softmax_log : dnnl::algorithm::softmax_accurate;
  const Desc data = Describe({op.axis.outer, op.axis.size, op.axis.inner}, Tag::abc);
  const auto forward = Forward<SoftmaxForward>(device, algorithm, data, data, 1);
  if (!op.backward) return {device, forward};
  return {device, Backward<SoftmaxBackward>(device, forward, algorithm, data, data, data, 1)};
}

Primitive MakeEltwise(Device& device, dnnl::algorithm algorithm, const UnaryOp& op) {
  const Desc data = Describe({op.count}, Tag::x);
  if (op.backward) return {device, EltwiseBackward(device, algorithm, data)};
  return {device, EltwiseForward(device, algorithm, data)};
}

}  // namespace gradwire::cpu
