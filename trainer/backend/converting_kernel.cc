#include "trainer/backend/converting_kernel.h"

#include <algorithm>

#include "common/tensor/half.h"

namespace gradwire {
namespace {

class ConvertingKernel : public Kernel {
 public:
  // An operand that has a float32 copy, at `offset` in the scratch memory.
  struct Copied {
    size_t index;
    int64_t count;
    size_t offset;
  };

  ConvertingKernel(std::unique_ptr<Kernel> kernel, Signature widened, Convert convert)
      : kernel_(std::move(kernel)), widened_(std::move(widened)), convert_(convert) {}

  void FindCopies(const Signature& actual) {
    inputs_ = CopiesOf(actual.inputs, widened_.inputs);
    outputs_ = CopiesOf(actual.outputs, widened_.outputs);
  }

  Needs needs() const override {
    return {floats_ + kernel_->needs().scratch, kernel_->needs().saved};
  }
  Implementation implementation() const override { return kernel_->implementation(); }

  void Run(const KernelArgs& args) override {
    KernelArgs wide = args;
    wide.signature = &widened_;
    wide.scratch += floats_;
    for (const auto& [index, count, offset] : inputs_) {
      convert_(args.inputs[index], args.scratch + offset, DType::kFloat32, count);
      wide.inputs[index] = args.scratch + offset;
    }
    for (const Copied& output : outputs_) wide.outputs[output.index] = args.scratch + output.offset;
    kernel_->Run(wide);
    for (const auto& [index, count, offset] : outputs_)
      convert_(args.scratch + offset, args.outputs[index], DType::kBFloat16, count);
  }

 private:
  std::vector<Copied> CopiesOf(const std::vector<Contents>& actual,
                               const std::vector<Contents>& widened) {
    std::vector<Copied> copies;
    for (size_t i = 0; i < actual.size(); ++i) {
      if (actual[i].type == widened[i].type) continue;
      copies.push_back({i, actual[i].count, floats_});
      floats_ += AlignedCount(actual[i].count);
    }
    return copies;
  }

  const std::unique_ptr<Kernel> kernel_;
  const Signature widened_;
  const Convert convert_;
  std::vector<Copied> inputs_, outputs_;
  size_t floats_ = 0;
};

}  // namespace

void ConvertInOneLoop(const void* from, void* to, DType to_type, int64_t count) {
  if (to_type == DType::kBFloat16) {
    const auto* floats = static_cast<const float*>(from);
    std::transform(floats, floats + count, static_cast<BFloat16*>(to),
                   [](float x) { return BFloat16(x); });
  } else {
    const auto* halves = static_cast<const BFloat16*>(from);
    std::transform(halves, halves + count, static_cast<float*>(to),
                   [](BFloat16 x) { return static_cast<float>(x); });
  }
}

Signature Widened(Signature signature) {
  for (std::vector<Contents>* operands : {&signature.inputs, &signature.outputs}) {
    for (Contents& operand : *operands) {
      if (operand.type == DType::kBFloat16) operand.type = DType::kFloat32;
    }
  }
  return signature;
}

std::unique_ptr<Kernel> Converting(std::unique_ptr<Kernel> kernel, const Signature& widened,
                                   const Signature& actual, Convert convert) {
  if (widened.bytes() == actual.bytes()) return kernel;
  auto converting = std::make_unique<ConvertingKernel>(std::move(kernel), widened, convert);
  converting->FindCopies(actual);
  return converting;
}

}  // namespace gradwire
