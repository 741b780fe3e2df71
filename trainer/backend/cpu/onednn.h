// What the kernels share, and all that differs between oneDNN 2 and 3. These throw dnnl::error.

#pragma once

#include <dnnl.hpp>
#include <unordered_map>

#include "absl/types/span.h"
#include "trainer/backend/backend.h"

namespace gradwire::cpu {

using Desc = dnnl::memory::desc;
using Dims = dnnl::memory::dims;
using Tag = dnnl::memory::format_tag;

struct Device {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  // The first error of any work that has run.
  absl::Status status;
};

// Whether the processor has instructions that multiply bf16.
bool HasBFloat16();

Desc Describe(const Dims& dims, Tag tag, DType type = DType::kFloat32);
Desc Describe(const Dims& dims, const Dims& strides);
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
  std::string name() const { return descriptor_.impl_info_str(); }
  // In floats.
  size_t scratch() const { return FloatsOf(Expects(DNNL_ARG_SCRATCHPAD)); }

  // Arguments whose data is null are left out. An error goes to the device's status.
  void Run(absl::Span<const Argument> arguments, float* scratch);

 private:
  Device* device_ = nullptr;
  dnnl::primitive_desc_base descriptor_;
  dnnl::primitive primitive_;
  std::unordered_map<int, dnnl::memory> memories_;
};

// A kernel that passes its first inputs and outputs to these slots of one primitive.
std::unique_ptr<Kernel> PrimitiveKernel(Primitive primitive, const std::vector<int>& input_slots,
                                        const std::vector<int>& output_slots);

Primitive MakeReorder(Device& device, const Desc& from, const Desc& to);
Primitive MakeProduct(Device& device, const Desc& left, const Desc& right, const Desc& result);
// It chooses the arrangement of the weights, whose sizes are `weights`. The pass's two inputs
// have the type `factors`.
Primitive MakeConv(Device& device, const ConvOp& op, const Dims& weights, DType factors,
                   DType result);
Primitive MakeSoftmax(Device& device, const SoftmaxOp& op);
Primitive MakeEltwise(Device& device, dnnl::algorithm algorithm, const UnaryOp& op);

}  // namespace gradwire::cpu
