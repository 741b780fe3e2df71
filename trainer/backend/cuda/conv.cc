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

bool NeedsFrame(const ConvOp& op) { return !CudnnCanPad(op.height) || !CudnnCanPad(op.width); }

// The convolution that cuDNN sees.
ConvOp Framed(ConvOp op) {
  if (!NeedsFrame(op)) return op;
  for (Sweep* s : {&op.height, &op.width}) {
    s->in = Framing(*s).out;
    s->padding = s->padding_end = 0;
  }
  return op;
}

// cuDNN wants all three tensors in one type, the weights with their channels last, and padding of
// its own kind. Those that are not so go through scratch memory, which holds the weights, x, y and
// then cuDNN's workspace.
class ConvKernel : public Kernel {
 public:
  ConvKernel(Device& device, const ConvOp& op, const Signature& signature,
             std::unique_ptr<ConvPlan> plan)
      : device_(device), op_(op), type_(signature.inputs[0].type), plan_(std::move(plan)) {
    const int64_t taps = op.height.kernel * op.width.kernel, group_in = op.in_channels / op.groups;
    const int64_t weights = op.out_channels * taps * group_in;
    // With one tap or one channel, both orders are the same.
    const bool arranges = taps > 1 && group_in > 1;
    channels_last_ = arranges
                         ? CopyOp{{op.out_channels, taps, group_in}, {group_in * taps, 1, taps}}
                         : CopyOp{{weights}, {1}};
    channels_last_.scatter = op.pass == ConvOp::kWeights;

    const auto staged = [&](ConvOp::Pass writer, bool differs, int64_t count) {
      differs |= op.pass == writer && signature.outputs[0].type != type_;
      return differs ? AlignedCount(Contents(count, type_).floats()) : 0;
    };
    const ConvOp framed = Framed(op);
    weight_floats_ = staged(ConvOp::kWeights, arranges, weights);
    x_floats_ = staged(ConvOp::kData, NeedsFrame(op),
                       op.batch * framed.height.in * framed.width.in * op.in_channels);
    y_floats_ = staged(ConvOp::kForward, false, Pixels() * op.out_channels);
  }

  Needs needs() const override {
    return {weight_floats_ + x_floats_ + y_floats_ +
            (plan_->workspace_bytes() + 3) / sizeof(float)};
  }
  Implementation implementation() const override { return {plan_->engine()}; }

  void Run(const KernelArgs& args) override {
    const bool forward = op_.pass == ConvOp::kForward, to_data = op_.pass == ConvOp::kData;
    const bool to_weights = op_.pass == ConvOp::kWeights;
    float* scratch = args.scratch;
    // Where cuDNN has a tensor that is the output if `written`, and otherwise that input.
    const auto place = [&](size_t floats, bool written, size_t input) -> void* {
      if (floats > 0) return std::exchange(scratch, scratch + floats);
      return written ? args.outputs[0] : const_cast<void*>(args.inputs[input]);
    };
    void* const weights = place(weight_floats_, to_weights, 1);
    void* const x = place(x_floats_, to_data, forward ? 0 : 1);
    void* const y = place(y_floats_, forward, 0);
    if (weight_floats_ > 0 && !to_weights)
      RunCopy(device_, channels_last_, InputOf(args, 1), {weights, type_});
    if (x_floats_ > 0 && !to_data) Move(Framing, InputOf(args, forward ? 0 : 1), {x, type_});

    device_.status.Update(plan_->Run({x, weights, y, scratch}));

    if (weight_floats_ > 0 && to_weights)
      RunCopy(device_, channels_last_, {weights, type_}, OutputOf(args));
    if (to_data && NeedsFrame(op_)) {
      Move(Unframing, {x, type_}, OutputOf(args));
    } else if (to_data) {
      RunEpilogue(device_, {1, args.signature->outputs[0].count}, {x, type_}, OutputOf(args));
    } else if (forward) {
      RunEpilogue(device_, {Pixels(), op_.out_channels, op_.has_bias ? args.in(2) : nullptr},
                  {y, type_}, OutputOf(args));
    }
  }

 private:
  int64_t Pixels() const { return op_.batch * op_.height.out * op_.width.out; }

  void Move(Sweep (*reframing)(const Sweep&), Input from, Output to) {
    const Sweep height = reframing(op_.height), width = reframing(op_.width);
    const int64_t count = op_.batch * height.out * width.out * op_.in_channels;
    device_.Run(
        Each<Reframe>{count, {height, width, height.out, width.out, op_.in_channels, from, to}},
        count * (SizeOf(from.type) + SizeOf(to.type)));
  }

  Device& device_;
  const ConvOp op_;
  const DType type_;
  const std::unique_ptr<ConvPlan> plan_;
  // Between the weights as they are stored and as cuDNN has them.
  CopyOp channels_last_;
  // Each is 0 if cuDNN uses the tensor where it lies.
  size_t weight_floats_ = 0, x_floats_ = 0, y_floats_ = 0;
};

}  // namespace

Made MakeKernel(Device& device, const ConvOp& op, const Signature& signature) {
  const ConvPlanOptions options = {signature.inputs[0].type, device.options.tf32,
                                   device.options.deterministic};
  if (const auto product = ProductInPlaceOf(op, options))
    return MakeKernel(device, *product, signature);
  absl::StatusOr<std::unique_ptr<ConvPlan>> plan =
      ConvPlan::Create(device.cudnn, Framed(op), options);
  if (plan.ok()) return std::make_unique<ConvKernel>(device, op, signature, *std::move(plan));
  if (!absl::IsUnimplemented(plan.status())) return plan.status();
  Log(absl::StrCat("warning: a slow kernel computes ", plan.status().message()));
  const auto run = [&device](const ConvOp& op, const KernelArgs& args) {
    const DirectConv body{op,
                          {{op.batch, 1, op.height, op.width}, op.pass == ConvOp::kData},
                          InputOf(args, 0),
                          InputOf(args, 1),
                          op.has_bias ? args.in(2) : nullptr,
                          OutputOf(args)};
    device.Run(Each<DirectConv>{args.signature->outputs[0].count, body}, args.signature->bytes());
  };
  return PlainKernel(op, run, {}, {"a direct convolution", true});
}

}  // namespace gradwire::cuda
