#include "trainer/backend/cpu/narrow_conv.h"

#include <dnnl.hpp>

#include "trainer/backend/cpu/loops.h"

namespace gradwire::cpu {
namespace {

// The sums of so many pixels, and of up to so many vectors of channels, stay in registers.
constexpr int64_t kPixels = 4, kMaxVectors = 3;
// More weights do not stay in the cache.
constexpr int64_t kMaxWeights = 64 << 10;

// The size of an axis with all the padding that the windows reach.
int64_t Reach(const Sweep& s) {
  return std::max(s.in, s.Source(s.out - 1, s.kernel - 1) + 1) + s.padding;
}

class NarrowConv : public Kernel {
 public:
  explicit NarrowConv(const ConvOp& op)
      : op_(op),
        row_(Reach(op.width) * op.in_channels),
        image_(Reach(op.height) * row_),
        patch_(op.height.kernel * op.width.kernel * op.in_channels),
        vectors_((op.out_channels + 7) / 8),
        parts_(PartsFor(op.batch, op.height.out * op.width.out * patch_)) {
    for (int64_t y = 0; y < op.height.out; ++y) {
      for (int64_t x = 0; x < op.width.out; ++x)
        corners_.push_back(y * op.height.stride * row_ + x * op.width.stride * op.in_channels);
    }
  }

  Needs needs() const override { return {size_t(8 * vectors_ * patch_ + parts_ * image_)}; }

  Implementation implementation() const override { return {"gradwire:narrow"}; }

  void Run(const KernelArgs& args) override {
    Arrange(args.in(1), args.scratch);
    ForParts(parts_, op_.batch, [&](int part, int64_t begin, int64_t end) {
      float* padded = args.scratch + 8 * vectors_ * patch_ + part * image_;
      std::fill_n(padded, image_, 0.0f);
      const int64_t row = op_.width.in * op_.in_channels;
      float* inside = padded + op_.height.padding * row_ + op_.width.padding * op_.in_channels;
      for (int64_t image = begin; image < end; ++image) {
        for (int64_t y = 0; y < op_.height.in; ++y)
          std::copy_n(args.in(0) + (image * op_.height.in + y) * row, row, inside + y * row_);
        Convolve({padded, args.scratch, op_.has_bias ? args.in(2) : nullptr,
                  args.out() + image * corners_.size() * op_.out_channels});
      }
    });
  }

 private:
  struct Image {
    const float* padded;
    const float* weights;
    const float* bias;
    float* out;
  };

  // The last vector overlaps the one before.
  int64_t ChannelOf(int64_t vector) const { return std::min(8 * vector, op_.out_channels - 8); }

  // How many vectors go together from `first` on. One alone would leave the processor waiting.
  int64_t BandAt(int64_t first) const {
    return vectors_ - first == 4 ? 2 : std::min(kMaxVectors, vectors_ - first);
  }

  // Band after band, each as [tap, in channel, out channel].
  void Arrange(const float* weights, float* to) const {
    const int64_t taps = patch_ / op_.in_channels;
    for (int64_t first = 0; first < vectors_; first += BandAt(first)) {
      const int64_t lanes = 8 * BandAt(first);
      for (int64_t lane = 0; lane < lanes; ++lane) {
        const float* from = weights + (ChannelOf(first + lane / 8) + lane % 8) * patch_;
        for (int64_t in = 0; in < op_.in_channels; ++in) {
          for (int64_t tap = 0; tap < taps; ++tap)
            to[8 * first * patch_ + (tap * op_.in_channels + in) * lanes + lane] = *from++;
        }
      }
    }
  }

  // The pixels from `pixel` on, of which those past the end repeat the last.
  template <int kVectors>
  [[gnu::always_inline]] void Tile(const Image& image, int64_t first, int64_t pixel) const {
    const int64_t last = corners_.size() - 1, run = op_.width.kernel * op_.in_channels;
    const float* weights = image.weights + 8 * first * patch_;
    const float* inputs[kPixels];
    for (int64_t p = 0; p < kPixels; ++p)
      inputs[p] = image.padded + corners_[std::min(pixel + p, last)];
    Eight sums[kPixels][kVectors] = {};
    for (int64_t y = 0; y < op_.height.kernel; ++y) {
      const int64_t begin = y * op_.height.dilation * row_;
      for (int64_t i = begin; i < begin + run; ++i, weights += 8 * int64_t{kVectors}) {
#pragma GCC unroll 4
        for (int64_t p = 0; p < kPixels; ++p) {
#pragma GCC unroll 3
          for (int64_t v = 0; v < kVectors; ++v)
            sums[p][v] += inputs[p][i] * EightAt(weights + 8 * v);
        }
      }
    }
#pragma GCC unroll 3
    for (int64_t v = 0; v < kVectors; ++v) {
      const int64_t channel = ChannelOf(first + v);
      const Eight bias = image.bias != nullptr ? EightAt(image.bias + channel) : Eight{};
#pragma GCC unroll 4
      for (int64_t p = 0; p < kPixels; ++p)
        EightAt(image.out + std::min(pixel + p, last) * op_.out_channels + channel) =
            sums[p][v] + bias;
    }
  }

  GW_FUSED void Convolve(const Image& image) const {
    for (int64_t first = 0; first < vectors_; first += BandAt(first)) {
      for (size_t pixel = 0; pixel < corners_.size(); pixel += kPixels) {
        if (BandAt(first) == 2) {
          Tile<2>(image, first, pixel);
        } else {
          Tile<3>(image, first, pixel);
        }
      }
    }
  }

  const ConvOp op_;
  // In floats: a row of a padded image, all of it, and the inputs of one output pixel.
  const int64_t row_, image_, patch_;
  const int64_t vectors_;
  const int parts_;
  // Where each output pixel's window begins in the padded image.
  std::vector<int64_t> corners_;
};

}  // namespace

std::unique_ptr<Kernel> MakeNarrowConv(const ConvOp& op) {
  const int64_t weights = op.out_channels * op.in_channels * op.height.kernel * op.width.kernel;
  const bool suits = op.pass == ConvOp::kForward && op.groups == 1 && op.width.dilation == 1 &&
                     op.out_channels > 8 && op.out_channels % 8 != 0 && weights <= kMaxWeights &&
                     dnnl::get_effective_cpu_isa() == dnnl::cpu_isa::avx2;
  return suits ? std::make_unique<NarrowConv>(op) : nullptr;
}

}  // namespace gradwire::cpu
