#include "tests/conformance/checking_backend.h"

#include <cstring>

#include "common/base/testing.h"
#include "common/tensor/half.h"
#include "trainer/backend/converting_kernel.h"
#include "trainer/backend/host_backend.h"
#include "trainer/backend/reference/reference_backend.h"
#include "trainer/ops/describe.h"

namespace gradwire {
namespace {

using Numbers = std::vector<double>;

Numbers NumbersOf(const void* data, Contents contents) {
  Numbers numbers(contents.count);
  for (int64_t i = 0; i < contents.count; ++i) {
    numbers[i] = contents.type == DType::kFloat64   ? static_cast<const double*>(data)[i]
                 : contents.type == DType::kFloat32 ? static_cast<const float*>(data)[i]
                                                    : float{static_cast<const BFloat16*>(data)[i]};
  }
  return numbers;
}

double Largest(const Numbers& numbers) {
  double largest = 0;
  for (const double number : numbers) largest = std::max(largest, std::abs(number));
  return largest;
}

// Runs one kernel of a back end on copies of the host's operands.
class Runner {
 public:
  Runner(Backend& backend, const Op& op, Signature signature)
      : backend_(backend),
        signature_(std::move(signature)),
        kernel_(Must(backend.Prepare(op, signature_))) {
    const auto* pool = std::get_if<MaxPoolOp>(&op);
    if (pool == nullptr) return;
    if (!pool->backward) {
      saved_ = kernel_->needs().saved;
    } else {
      forward_ =
          std::make_unique<Runner>(backend, MaxPoolOp{pool->pooling},
                                   Signature{{signature_.inputs[1]}, {signature_.inputs[2], 0}});
    }
  }

  std::vector<Numbers> Results(const KernelArgs& given) {
    const std::vector<Floats> outputs = Run(given);
    std::vector<Numbers> results;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Contents contents = signature_.outputs[i];
      const Floats host = Must(backend_.AllocateStaging(contents.floats()));
      if (contents.count > 0) backend_.Download(host.get(), outputs[i].get(), contents.floats());
      EXPECT_OK(backend_.Wait());
      results.push_back(NumbersOf(host.get(), contents));
    }
    return results;
  }

 private:
  Floats Allocate(size_t floats) { return floats == 0 ? nullptr : Must(backend_.Allocate(floats)); }

  std::vector<Floats> Run(const KernelArgs& given) {
    std::vector<Floats> kept, outputs;
    KernelArgs args{.step = given.step, .signature = &signature_};
    args.scratch = kept.emplace_back(Must(backend_.Allocate(kernel_->needs().scratch))).get();
    for (size_t i = 0; i < given.inputs.size(); ++i) {
      const Contents contents = signature_.inputs[i];
      float* device = kept.emplace_back(Allocate(contents.floats())).get();
      args.inputs.push_back(device);
      if (device == nullptr) continue;
      float* host = kept.emplace_back(Must(backend_.AllocateStaging(contents.floats()))).get();
      std::memcpy(host, given.inputs[i], contents.bytes());
      backend_.Upload(device, host, contents.floats());
    }
    // What a max pool saves for its gradient is the back end's own.
    if (forward_) args.inputs[3] = kept.emplace_back(forward_->Run({{given.inputs[1]}})[1]).get();
    for (const Contents& contents : signature_.outputs)
      outputs.push_back(Allocate(contents.floats()));
    if (saved_ > 0) outputs[1] = Allocate(saved_);
    for (const Floats& output : outputs) args.outputs.push_back(output.get());
    kernel_->Run(args);
    EXPECT_OK(backend_.Wait());
    return outputs;
  }

  Backend& backend_;
  const Signature signature_;
  const std::unique_ptr<Kernel> kernel_;
  size_t saved_ = 0;
  std::unique_ptr<Runner> forward_;
};

class CheckingKernel : public Kernel {
 public:
  CheckingKernel(Backend& reference, Backend& tested, const Op& op, const Signature& signature,
                 double tolerance)
      : op_(op),
        tolerance_(tolerance),
        exact_(reference, op, {signature.inputs, Widened(signature).outputs}),
        tested_(tested, op, signature),
        kernel_(Must(reference.Prepare(op, signature))) {}

  Needs needs() const override { return kernel_->needs(); }

  void Run(const KernelArgs& args) override {
    SCOPED_TRACE(DescribeOp(op_));
    const std::vector<Numbers> expected = exact_.Results(args), actual = tested_.Results(args);
    for (size_t output = 0; output < expected.size(); ++output)
      Compare(args, output, actual[output], expected[output]);
    kernel_->Run(args);
  }

 private:
  void Compare(const KernelArgs& args, size_t output, const Numbers& actual,
               const Numbers& expected) const {
    const auto& [inputs, outputs] = *args.signature;
    double absolute = tolerance_ * std::max(1.0, Largest(expected));
    double relative = outputs[output].type == DType::kBFloat16 ? kBFloat16Rounding : 0;
    if (const auto* conv = std::get_if<ConvOp>(&op_); conv && inputs[0].type == DType::kBFloat16) {
      relative = kBFloat16Rounding + (conv->has_bias ? relative : 0);
      if (conv->has_bias)
        absolute += kBFloat16Rounding * Largest(NumbersOf(args.inputs[2], inputs[2]));
    }
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_NEAR(actual[i], expected[i], absolute + relative * std::abs(expected[i]))
          << "output " << output << "[" << i << "]";
    }
  }

  const Op op_;
  const double tolerance_;
  Runner exact_, tested_;
  const std::unique_ptr<Kernel> kernel_;
};

class CheckingBackend : public HostBackend {
 public:
  CheckingBackend(Backend& tested, double tolerance) : tested_(tested), tolerance_(tolerance) {}

  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const Op& op,
                                                  const Signature& signature) override {
    return std::make_unique<CheckingKernel>(*reference_, tested_, op, signature, tolerance_);
  }

 private:
  const std::unique_ptr<Backend> reference_ = NewReferenceBackend();
  Backend& tested_;
  const double tolerance_;
};

}  // namespace

std::unique_ptr<Backend> NewCheckingBackend(Backend& tested, double tolerance) {
  return std::make_unique<CheckingBackend>(tested, tolerance);
}

}  // namespace gradwire
