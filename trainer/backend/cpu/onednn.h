// What the kernels share, and all that differs between oneDNN 2 and 3. These throw dnnl::error.

#pragma once

#include <dnnl.hpp>
#include <initializer_list>
#include <unordered_map>

#include "trainer/backend/backend.h"

namespace gradwire::cpu {

using Desc = dnnl::memory::desc;
using Dims = dnnl::memory::dims;
using Tag = dnnl::memory::format_tag;

// [batch, height, width, channels]: what convolutions write.
inline constexpr Layout kChannelsLast{1};

struct Device {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  // The first error of any work that has run.
  absl::Status status;
};

Desc Describe(const Dims& dims, Tag tag);
// Four axes in that layout.
Desc Describe(const Dims& dims, Layout layout);
size_t FloatsOf(const Desc& desc);

// A primitive that is ready to run on raw pointers.
class Primitive {
 public:
  struct Argument {
    int slot;
    const void* data;
  };

  Primitive() = default;
  Primitive(Device& device, const dnnl::primitive_desc_base& descriptor);

  explicit operator bool() const { return device_ != nullptr; }
  // The arrangement that it expects in DNNL_ARG_... `slot`.
  Desc Expects(int slot) const;
  // In floats.
  size_t scratch() const { return FloatsOf(Expects(DNNL_ARG_SCRATCHPAD)); }

  // Arguments whose data is null are left out. An error goes to the device's status.
  void Run(std::initializer_list<Argument> arguments, float* scratch);

 private:
  Device* device_ = nullptr;
  dnnl::primitive_desc_base descriptor_;
  dnnl::primitive primitive_;
  std::unordered_map<int, dnnl::memory> memories_;
};

struct Window {
  Window(const Sweep& height, const Sweep& width)
      : kernel{height.kernel, width.kernel},
        strides{height.stride, width.stride},
        padding{height.padding, width.padding} {}

  Dims kernel, strides, padding;
};

struct ConvDescs {
  // `bias` is empty if there is none.
  Desc source, weights, bias, destination;
  Window window;
};

struct Differentiable {
  Primitive forward;
  // Empty unless it was asked for.
  Primitive backward_data;
  Primitive backward_weights;
};

Primitive MakeReorder(Device& device, const Desc& from, const Desc& to);
Primitive MakeProduct(Device& device, const Desc& left, const Desc& right, const Desc& result);
Differentiable MakeConv(Device& device, const ConvDescs& conv, bool backward_data);
Differentiable MakeMaxPool(Device& device, const Desc& source, const Desc& destination,
                           const Window& window);

}  // namespace gradwire::cpu
