#include <algorithm>
#include <tuple>

#include "absl/strings/str_format.h"
#include "absl/types/span.h"
#include "common/base/report.h"
#include "trainer/backend/cuda/kernels.h"

namespace gradwire::cuda {
namespace {

// cuDNN pads both ends of an axis alike, and its backward passes want less padding than the window.
bool CanPad(const Sweep& s) {
  const int64_t slack = s.in + 2 * s.padding - s.span();
  return s.padding < s.span() && slack >= 0 && slack / s.stride + 1 == s.out;
}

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

std::string Describe(const ConvOp& op) {
  constexpr const char* kPasses[] = {"forward pass", "input gradient", "weight gradient"};
  const Sweep &h = op.height, &w = op.width;
  return absl::StrFormat(
      "the %s of a convolution from [%d, %d, %d, %d] to %d channels (kernel %dx%d, stride %dx%d, "
      "dilation %dx%d, %d groups)",
      kPasses[op.pass], op.batch, op.in_channels, h.in, w.in, op.out_channels, h.kernel, w.kernel,
      h.stride, w.stride, h.dilation, w.dilation, op.groups);
}

// The three passes differ in their functions' names and in the order of their arguments. All take
// the descriptors in the order of their two inputs, the convolution, and the output.
template <typename Performance, auto kRank, auto kWorkspace, auto kRun>
struct Pass {
  using Algorithm = decltype(Performance::algo);
  using Ranked = Performance;
  static constexpr auto Rank = kRank;
  static constexpr auto Workspace = kWorkspace;
  static constexpr auto Run = kRun;
};

struct ForwardPass : Pass<cudnnConvolutionFwdAlgoPerf_t, cudnnGetConvolutionForwardAlgorithm_v7,
                          cudnnGetConvolutionForwardWorkspaceSize, cudnnConvolutionForward> {
  static constexpr Algorithm kExact[] = {CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
                                         CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM};
  static auto Order(auto x, auto weights, auto y) { return std::tuple(x, weights, y); }
};

struct DataPass
    : Pass<cudnnConvolutionBwdDataAlgoPerf_t, cudnnGetConvolutionBackwardDataAlgorithm_v7,
           cudnnGetConvolutionBackwardDataWorkspaceSize, cudnnConvolutionBackwardData> {
  static constexpr Algorithm kExact[] = {CUDNN_CONVOLUTION_BWD_DATA_ALGO_1};
  static auto Order(auto x, auto weights, auto y) { return std::tuple(weights, y, x); }
};

struct WeightsPass
    : Pass<cudnnConvolutionBwdFilterAlgoPerf_t, cudnnGetConvolutionBackwardFilterAlgorithm_v7,
           cudnnGetConvolutionBackwardFilterWorkspaceSize, cudnnConvolutionBackwardFilter> {
  static constexpr Algorithm kExact[] = {CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1};
  static auto Order(auto x, auto weights, auto y) { return std::tuple(x, y, weights); }
};

// The scratch memory holds the weights with their channels last, as cuDNN wants them beside such
// images; then the framed image, if cuDNN cannot pad it; then cuDNN's workspace.
template <typename P>
class ConvKernel : public Kernel {
 public:
  ConvKernel(Device& device, const ConvOp& op)
      : device_(device),
        op_(op),
        taps_(op.height.kernel * op.width.kernel),
        group_in_(op.in_channels / op.groups),
        weights_(op.out_channels * taps_ * group_in_),
        channels_last_({op.out_channels, taps_, group_in_}, {group_in_ * taps_, 1, taps_}),
        framed_(!CanPad(op.height) || !CanPad(op.width)),
        height_(framed_ ? Framing(op.height).out : op.height.in),
        width_(framed_ ? Framing(op.width).out : op.width.in) {}

  absl::Status Prepare() {
    const double pixels = std::max(1.0 * height_ * width_ * op_.in_channels,
                                   1.0 * op_.height.out * op_.width.out * op_.out_channels);
    if (std::max(pixels * op_.batch, 1.0 * weights_) > INT32_MAX) {
      return Exhausted("cuDNN takes tensors of at most 2^31 elements; lower --batch_size");
    }
    GW_RETURN_IF_ERROR(SetDescriptors());
    return ChooseAlgorithm();
  }

  Needs needs() const override {
    return {WeightFloats() + FrameFloats() + (workspace_bytes_ + 3) / sizeof(float)};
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

    const auto [a_type, b_type, out_type] = Types();
    const auto [a, b, out] = P::Order(framed_ ? frame : x, weights, y);
    // They are read during the call. With a factor of 0, the output need not hold numbers.
    const float one = 1, zero = 0;
    device_.status.Update(
        ToStatus(P::Run(device_.cudnn, &one, a_type, a, b_type, b, conv_, algorithm_,
                        frame + FrameFloats(), workspace_bytes_, &zero, out_type, out),
                 "cuDNN's convolution"));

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

  auto Types() const {
    return P::Order(cudnnTensorDescriptor_t{x_}, cudnnFilterDescriptor_t{filter_},
                    cudnnTensorDescriptor_t{y_});
  }

  void Move(Sweep height, Sweep width, const float* from, float* to) {
    device_.Run(op_.batch * height.out * width.out * op_.in_channels,
                Reframe{op_.in_channels, height, width, from, to});
  }

  absl::Status SetDescriptors() {
    const Sweep &h = op_.height, &w = op_.width;
    GW_RETURN_IF_ERROR(GW_CUDA(cudnnCreateTensorDescriptor, x_.out()));
    GW_RETURN_IF_ERROR(GW_CUDA(cudnnCreateTensorDescriptor, y_.out()));
    GW_RETURN_IF_ERROR(GW_CUDA(cudnnCreateFilterDescriptor, filter_.out()));
    GW_RETURN_IF_ERROR(GW_CUDA(cudnnCreateConvolutionDescriptor, conv_.out()));
    // The sizes are given channels first, whatever the format.
    GW_RETURN_IF_ERROR(GW_CUDA(cudnnSetTensor4dDescriptor, x_, CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT,
                               op_.batch, op_.in_channels, height_, width_));
    GW_RETURN_IF_ERROR(GW_CUDA(cudnnSetTensor4dDescriptor, y_, CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT,
                               op_.batch, op_.out_channels, h.out, w.out));
    GW_RETURN_IF_ERROR(GW_CUDA(cudnnSetFilter4dDescriptor, filter_, CUDNN_DATA_FLOAT,
                               CUDNN_TENSOR_NHWC, op_.out_channels, group_in_, h.kernel, w.kernel));
    GW_RETURN_IF_ERROR(GW_CUDA(cudnnSetConvolution2dDescriptor, conv_, framed_ ? 0 : h.padding,
                               framed_ ? 0 : w.padding, h.stride, w.stride, h.dilation, w.dilation,
                               CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
    GW_RETURN_IF_ERROR(GW_CUDA(cudnnSetConvolutionGroupCount, conv_, op_.groups));
    // cuDNN's default allows TF32.
    return GW_CUDA(cudnnSetConvolutionMathType, conv_,
                   device_.options.tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH);
  }

  // By cuDNN's heuristics, since timing the algorithms would let the choice differ between runs.
  // The exact ones are deterministic, and have none of the rounding of FFT and Winograd transforms.
  absl::Status ChooseAlgorithm() {
    const auto [a, b, out] = Types();
    typename P::Ranked ranked[32];
    int count = 0;
    // Without a ranking, the exact ones are still worth a try.
    if (P::Rank(device_.cudnn, a, b, conv_, out, std::size(ranked), &count, ranked) !=
        CUDNN_STATUS_SUCCESS)
      count = 0;
    std::vector<typename P::Algorithm> candidates;
    for (const auto& one : absl::MakeSpan(ranked, count)) {
      const bool exact = std::count(std::begin(P::kExact), std::end(P::kExact), one.algo) > 0;
      if (one.status == CUDNN_STATUS_SUCCESS && (exact || !device_.options.deterministic)) {
        candidates.push_back(one.algo);
      }
    }
    candidates.insert(candidates.end(), std::begin(P::kExact), std::end(P::kExact));
    // The first whose workspace is modest, or else the one with the smallest. The limit does not go
    // by the free memory, which differs between runs too.
    constexpr size_t kModest = 1 << 30;
    absl::Status refusal;
    workspace_bytes_ = SIZE_MAX;
    for (const auto candidate : candidates) {
      size_t bytes = 0;
      const absl::Status status =
          ToStatus(P::Workspace(device_.cudnn, a, b, conv_, out, candidate, &bytes), "cuDNN");
      if (!status.ok()) refusal = status;
      if (!status.ok() || bytes >= workspace_bytes_) continue;
      algorithm_ = candidate;
      workspace_bytes_ = bytes;
      if (bytes <= kModest) break;
    }
    if (workspace_bytes_ != SIZE_MAX) return absl::OkStatus();
    return absl::UnimplementedError(refusal.message());
  }

  Device& device_;
  const ConvOp op_;
  const int64_t taps_, group_in_, weights_;
  // Of the weights as they are stored.
  const View channels_last_;
  const bool framed_;
  // Of the image that cuDNN sees.
  const int64_t height_, width_;
  Handle<cudnnTensorDescriptor_t, cudnnDestroyTensorDescriptor> x_, y_;
  Handle<cudnnFilterDescriptor_t, cudnnDestroyFilterDescriptor> filter_;
  Handle<cudnnConvolutionDescriptor_t, cudnnDestroyConvolutionDescriptor> conv_;
  typename P::Algorithm algorithm_{};
  size_t workspace_bytes_ = 0;
};

template <typename P>
Made Make(Device& device, const ConvOp& op) {
  auto kernel = std::make_unique<ConvKernel<P>>(device, op);
  const absl::Status status = kernel->Prepare();
  if (status.ok()) return kernel;
  if (!absl::IsUnimplemented(status)) return Annotate(status, Describe(op));
  Log(absl::StrCat("warning: a slow kernel computes ", Describe(op),
                   ", since no algorithm suits it: ", status.message()));
  return PlainKernel(op, [&device](const ConvOp& op, const KernelArgs& args) {
    device.Run(OutputCount(op), DirectConv{op, args.in(0), args.in(1), args.out()});
    RunBias(device, op, args);
  });
}

}  // namespace

Made MakeKernel(Device& device, const ConvOp& op) {
  if (op.pass == ConvOp::kForward) return Make<ForwardPass>(device, op);
  return op.pass == ConvOp::kData ? Make<DataPass>(device, op) : Make<WeightsPass>(device, op);
}

}  // namespace gradwire::cuda
