#include "common/base/report.h"
#include "trainer/backend/cuda/conv_plan.h"
#include "trainer/backend/cuda/kernels.h"

namespace gradwire::cuda {
namespace {

// From the image to just what the windows cover of it and its padding, and back.
Sweep Framing(const Sweep& s) {
  return {.in = s.in, .out = (s.out - 1) * s.stride + s.span(), .padding = s.padding};
}
Sweep Unframing(const Sweep& s) {
  return {.in = Framing(s).out, .out = s.in, .padding = -s.padding};
}

int64_t OutputCount(const ConvOp& op) {
  const Sweep &h = op.height, &w = op.width;
  if (op.pass == ConvOp::kForward) return op.batch * h.out * w.out * op.out_channels;
  if (op.pass == ConvOp::kData) return op.batch * h.in * w.in * op.in_channels;
  return op.out_channels * (op.in_channels / op.groups) * h.kernel * w.kernel;
}

void RunBias(Device& device, const ConvOp& op, const KernelArgs& args) {
  if (op.has_bias) device.Run(OutputCount(op), AddBias{op.out_channels, args.in(2), args.out()});
}

// The scratch memory holds the weights with their channels last, as cuDNN wants them beside such
// images; then the framed image, if cuDNN cannot pad it; then cuDNN's workspace.
class ConvKernel : public Kernel {
 public:
  ConvKernel(Device& device, const ConvOp& op)
      : device_(device),
        op_(op),
        taps_(op.height.kernel * op.width.kernel),
        group_in_(op.in_channels / op.groups),
        weights_(op.out_channels * taps_ * group_in_),
        channels_last_({op.out_channels, taps_, group_in_}, {group_in_ * taps_, 1, taps_}),
        framed_(!CudnnCanPad(op.height) || !CudnnCanPad(op.width)),
        height_(framed_ ? Framing(op.height).out : op.height.in),
        width_(framed_ ? Framing(op.width).out : op.width.in) {}

  absl::Status Prepare() {
    ConvOp seen = op_;
    seen.height.in = height_;
    seen.width.in = width_;
    if (framed_) seen.height.padding = seen.width.padding = 0;
    GW_ASSIGN_OR_RETURN(plan_, ConvPlan::Create(device_.cudnn, seen,
                                                {.tf32 = device_.options.tf32,
                                                 .deterministic = device_.options.deterministic}));
    return absl::OkStatus();
  }

  Needs needs() const override {
    return {WeightFloats() + FrameFloats() + (plan_->workspace_bytes() + 3) / sizeof(float)};
  }

  void Run(const KernelArgs& args) override {
    float *weights = args.scratch, *frame = weights + WeightFloats();
    const bool forward = op_.pass == ConvOp::kForward, to_data = op_.pass == ConvOp::kData;
    const bool to_weights = op_.pass == ConvOp::kWeights;
    float* const x = to_data ? args.out() : const_cast<float*>(args.in(forward ? 0 : 1));
    float* const y = forward ? args.out() : const_cast<float*>(args.in(0));
    // With one tap or one channel, both orders are the same.
    const bool arranges = taps_ > 1 && group_in_ > 1;
    if (!arranges) weights = to_weights ? args.out() : const_cast<float*>(args.in(1));
    if (arranges && !to_weights)
      device_.Run(weights_, Copy{channels_last_, false, args.in(1), weights});
    if (framed_ && !to_data) Move(Framing(op_.height), Framing(op_.width), x, frame);

    device_.status.Update(plan_->Run({framed_ ? frame : x, weights, y, frame + FrameFloats()}));

    if (arranges && to_weights)
      device_.Run(weights_, Copy{channels_last_, true, weights, args.out()});
    if (framed_ && to_data) Move(Unframing(op_.height), Unframing(op_.width), frame, x);
    RunBias(device_, op_, args);
  }

 private:
  // Whole cache lines keep each part aligned to the 16 bytes that cuDNN needs.
  size_t WeightFloats() const { return AlignedCount(weights_); }
  size_t FrameFloats() const {
    return framed_ ? AlignedCount(op_.batch * height_ * width_ * op_.in_channels) : 0;
  }

  void Move(Sweep height, Sweep width, const float* from, float* to) {
    device_.Run(op_.batch * height.out * width.out * op_.in_channels,
                Reframe{op_.in_channels, height, width, from, to});
  }

  Device& device_;
  const ConvOp op_;
  const int64_t taps_, group_in_, weights_;
  // Of the weights as they are stored.
  const View channels_last_;
  const bool framed_;
  // Of the image that cuDNN sees.
  const int64_t height_, width_;
  std::unique_ptr<ConvPlan> plan_;
};

}  // namespace

Made MakeKernel(Device& device, const ConvOp& op) {
  auto kernel = std::make_unique<ConvKernel>(device, op);
  const absl::Status status = kernel->Prepare();
  if (status.ok()) return kernel;
  if (!absl::IsUnimplemented(status)) return status;
  Log(absl::StrCat("warning: a slow kernel computes ", Describe(op),
                   ", since no algorithm suits it: ", status.message()));
  return PlainKernel(op, [&device](const ConvOp& op, const KernelArgs& args) {
    device.Run(OutputCount(op), DirectConv{op, args.in(0), args.in(1), args.out()});
    RunBias(device, op, args);
  });
}

}  // namespace gradwire::cuda
