#include "trainer/backend/reference/reference_backend.h"

#include <algorithm>
#include <cmath>

#include "trainer/backend/host_backend.h"

namespace gradwire {
namespace {

// Calls `visit(source, tap)` for each tap of the window at output `position` that is not padding.
// `source` and `position` count through an input and an output plane, and `tap` through the kernel.
template <typename Visit>
void ForEachTap(const Sweep& height, const Sweep& width, int64_t position, Visit visit) {
  for (int64_t i = 0; i < height.kernel; ++i) {
    const int64_t y = height.Source(position / width.out, i);
    for (int64_t j = 0; j < width.kernel && y >= 0 && y < height.in; ++j) {
      const int64_t x = width.Source(position % width.out, j);
      if (x >= 0 && x < width.in) visit(y * width.in + x, i * width.kernel + j);
    }
  }
}

// Each output is a bias plus a sum of products x * weight.
class ConvKernel : public Kernel {
 public:
  explicit ConvKernel(const ConvOp& op)
      : op_(op),
        in_plane_(op.height.in * op.width.in),
        out_plane_(op.height.out * op.width.out),
        taps_(op.height.kernel * op.width.kernel),
        outputs_(op.batch * op.out_channels * out_plane_) {}

  void Forward(const KernelArgs& args) override {
    const float *x = args.inputs[0], *weight = args.inputs[1];
    for (int64_t y = 0; y < outputs_; ++y) {
      double sum = op_.has_bias ? args.inputs[2][ChannelOf(y)] : 0;
      ForEachProduct(y, [&](int64_t i, int64_t w) { sum += double{x[i]} * weight[w]; });
      args.output[y] = sum;
    }
  }

  void Backward(const KernelArgs& args) override {
    const float *x = args.inputs[0], *weight = args.inputs[1];
    std::vector<double> sums[] = {std::vector<double>(op_.batch * op_.in_channels * in_plane_),
                                  std::vector<double>(op_.out_channels * op_.in_channels * taps_),
                                  std::vector<double>(op_.out_channels)};
    for (int64_t y = 0; y < outputs_; ++y) {
      const double gradient = args.output_gradient[y];
      ForEachProduct(y, [&](int64_t i, int64_t w) {
        sums[0][i] += gradient * weight[w];
        sums[1][w] += gradient * x[i];
      });
      sums[2][ChannelOf(y)] += gradient;
    }
    for (size_t i = 0; i < args.input_gradients.size(); ++i) {
      if (float* out = args.input_gradients[i]) std::copy(sums[i].begin(), sums[i].end(), out);
    }
  }

 private:
  int64_t ChannelOf(int64_t output) const { return output / out_plane_ % op_.out_channels; }

  template <typename Visit>
  void ForEachProduct(int64_t output, Visit visit) const {
    const int64_t sample = output / out_plane_ / op_.out_channels, channel = ChannelOf(output);
    ForEachTap(op_.height, op_.width, output % out_plane_, [&](int64_t source, int64_t tap) {
      for (int64_t c = 0; c < op_.in_channels; ++c) {
        visit((sample * op_.in_channels + c) * in_plane_ + source,
              (channel * op_.in_channels + c) * taps_ + tap);
      }
    });
  }

  const ConvOp op_;
  const int64_t in_plane_, out_plane_, taps_, outputs_;
};

class MaxPoolKernel : public Kernel {
 public:
  explicit MaxPoolKernel(const MaxPoolOp& op)
      : op_(op),
        in_plane_(op.height.in * op.width.in),
        out_plane_(op.height.out * op.width.out),
        planes_(op.batch * op.channels) {}

  void Forward(const KernelArgs& args) override {
    const float* x = args.inputs[0];
    for (int64_t y = 0; y < planes_ * out_plane_; ++y) args.output[y] = x[Winner(x, y)];
  }

  void Backward(const KernelArgs& args) override {
    std::fill_n(args.input_gradients[0], planes_ * in_plane_, 0.0f);
    for (int64_t y = 0; y < planes_ * out_plane_; ++y) {
      args.input_gradients[0][Winner(args.inputs[0], y)] += args.output_gradient[y];
    }
  }

 private:
  int64_t Winner(const float* x, int64_t output) const {
    int64_t winner = -1;
    ForEachTap(op_.height, op_.width, output % out_plane_, [&](int64_t source, int64_t) {
      const int64_t i = output / out_plane_ * in_plane_ + source;
      if (winner < 0 || x[i] > x[winner] || std::isnan(x[i])) winner = i;
    });
    return winner;
  }

  const MaxPoolOp op_;
  const int64_t in_plane_, out_plane_, planes_;
};

class ReluKernel : public Kernel {
 public:
  explicit ReluKernel(int64_t count) : count_(count) {}

  void Forward(const KernelArgs& args) override {
    for (int64_t i = 0; i < count_; ++i) args.output[i] = std::max(args.inputs[0][i], 0.0f);
  }

  void Backward(const KernelArgs& args) override {
    for (int64_t i = 0; i < count_; ++i) {
      args.input_gradients[0][i] = args.inputs[0][i] > 0 ? args.output_gradient[i] : 0;
    }
  }

 private:
  const int64_t count_;
};

// A linear layer is a convolution of one pixel.
std::unique_ptr<Kernel> MakeKernel(const LinearOp& op) {
  constexpr Sweep kPixel{.in = 1, .out = 1, .kernel = 1};
  return std::make_unique<ConvKernel>(ConvOp{op.rows, op.in, op.out, kPixel, kPixel, op.has_bias});
}
std::unique_ptr<Kernel> MakeKernel(const ConvOp& op) { return std::make_unique<ConvKernel>(op); }
std::unique_ptr<Kernel> MakeKernel(const ReluOp& op) {
  return std::make_unique<ReluKernel>(op.count);
}
std::unique_ptr<Kernel> MakeKernel(const MaxPoolOp& op) {
  return std::make_unique<MaxPoolKernel>(op);
}
// The executor flattens a plain tensor by itself, and this back end has no others.
std::unique_ptr<Kernel> MakeKernel(const FlattenOp&) { return nullptr; }

class ReferenceBackend : public HostBackend {
 public:
  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec) override {
    std::unique_ptr<Kernel> kernel =
        std::visit([](const auto& op) { return MakeKernel(op); }, spec.op);
    GW_CHECK(kernel != nullptr);
    return kernel;
  }
};

}  // namespace

std::unique_ptr<Backend> NewReferenceBackend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace gradwire
