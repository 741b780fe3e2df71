#include "trainer/backend/cpu/onednn.h"

namespace gradwire::cpu {
namespace {

constexpr auto kTraining = dnnl::prop_kind::forward_training;
constexpr auto kDirect = dnnl::algorithm::convolution_direct;
constexpr auto kMax = dnnl::algorithm::pooling_max;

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

using PoolForward = dnnl::pooling_forward;
using PoolBackward = dnnl::pooling_backward;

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

using PoolForward = dnnl::pooling_v2_forward;
using PoolBackward = dnnl::pooling_v2_backward;

#endif

}  // namespace

Desc Describe(const Dims& dims, Tag tag) { return {dims, dnnl::memory::data_type::f32, tag}; }

Desc Describe(const Dims& dims, Layout layout) {
  return Describe(dims, layout == kChannelsLast ? Tag::nhwc : Tag::nchw);
}

size_t FloatsOf(const Desc& desc) { return AlignedCount((desc.get_size() + 3) / 4); }

Primitive::Primitive(Device& device, const dnnl::primitive_desc_base& descriptor)
    : device_(&device), descriptor_(descriptor), primitive_(descriptor.get()) {}

Desc Primitive::Expects(int slot) const {
  return device_ ? descriptor_.query_md(dnnl::query::exec_arg_md, slot) : Desc();
}

void Primitive::Run(std::initializer_list<Argument> arguments, float* scratch) {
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

Primitive MakeReorder(Device& device, const Desc& from, const Desc& to) {
  return {device,
          dnnl::reorder::primitive_desc(device.engine, from, device.engine, to, Attributes())};
}

Primitive MakeProduct(Device& device, const Desc& left, const Desc& right, const Desc& result) {
  return {device, Product(device, left, right, result)};
}

Differentiable MakeConv(Device& device, const ConvDescs& conv, bool backward_data) {
  const Window& w = conv.window;
  const auto forward =
      Forward<dnnl::convolution_forward>(device, kDirect, conv.source, conv.weights, conv.bias,
                                         conv.destination, w.strides, w.padding, w.padding);
  Differentiable made{.forward = {device, forward}};
  made.backward_weights = {
      device, Backward<dnnl::convolution_backward_weights>(
                  device, forward, kDirect, conv.source, conv.weights, conv.bias, conv.destination,
                  w.strides, w.padding, w.padding)};
  if (backward_data) {
    made.backward_data = {device, Backward<dnnl::convolution_backward_data>(
                                      device, forward, kDirect, conv.source, conv.weights,
                                      conv.destination, w.strides, w.padding, w.padding)};
  }
  return made;
}

Differentiable MakeMaxPool(Device& device, const Desc& source, const Desc& destination,
                           const Window& w) {
  const Dims no_dilation = {0, 0};
  const auto forward = Forward<PoolForward>(device, kMax, source, destination, w.strides, w.kernel,
                                            no_dilation, w.padding, w.padding);
  const auto backward =
      Backward<PoolBackward>(device, forward, kMax, source, destination, w.strides, w.kernel,
                             no_dilation, w.padding, w.padding);
  return {{device, forward}, {device, backward}};
}

}  // namespace gradwire::cpu
