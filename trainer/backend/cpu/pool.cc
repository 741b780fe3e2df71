#include <cstring>
#include <numeric>

#include "absl/container/inlined_vector.h"
#include "trainer/backend/cpu/kernels.h"
#include "trainer/backend/cpu/loops.h"

namespace gradwire::cpu {
namespace {

// By output pixel: where the inputs of its window begin in an image.
using Windows = std::vector<absl::InlinedVector<int64_t, 9>>;

Windows WindowsOf(const Pooling& pooling) {
  Windows windows(pooling.height.out * pooling.width.out);
  for (size_t pixel = 0; pixel < windows.size(); ++pixel) {
    reference::ForEachTap(pooling.height, pooling.width, pixel, [&](int64_t source, int64_t) {
      windows[pixel].push_back(source * pooling.channels);
    });
  }
  return windows;
}

// One image of each operand, as floats. Going forward, `gradients` and `maxima` are null.
struct Image {
  const float *x, *gradients, *maxima;
  float* out;
};

// A vector of channels at a time. The last vector overlaps the one before, and has no gradient
// where it does.
template <typename Vector>
[[gnu::always_inline]] inline void MaxPoolAs(const MaxPoolOp& op, const Windows& windows,
                                             const Image& image) {
  constexpr int64_t kLanes = std::is_same_v<Vector, Eight> ? 8 : 1;
  const int64_t channels = op.pooling.channels;
  const auto [x, gradients, maxima, out] = image;
  float numbers[kLanes];
  std::iota(numbers, numbers + kLanes, 0.0f);
  Vector lanes, value, best, gradient, sum;
  std::memcpy(&lanes, numbers, sizeof lanes);
  int64_t pixel = 0;
  for (const absl::Span<const int64_t> taps : windows) {
    for (int64_t next = 0; next < channels; next += kLanes) {
      const int64_t c = std::min(next, channels - kLanes), y = pixel * channels + c;
      if (!op.backward) {
        best = Vector{} - INFINITY;
        for (const int64_t tap : taps) {
          std::memcpy(&value, x + tap + c, sizeof value);
          // Only a NaN differs from itself, and it wins.
          best = (value > best) | (value != value) ? value : best;  // NOLINT
        }
        std::memcpy(out + y, &best, sizeof best);
        continue;
      }
      std::memcpy(&gradient, gradients + y, sizeof gradient);
      std::memcpy(&best, maxima + y, sizeof best);
      gradient = lanes >= static_cast<float>(next - c) ? gradient : Vector{};
      for (const int64_t tap : taps) {
        std::memcpy(&value, x + tap + c, sizeof value);
        std::memcpy(&sum, out + tap + c, sizeof sum);
        sum += value == best ? gradient : Vector{};
        gradient = value == best ? Vector{} : gradient;
        std::memcpy(out + tap + c, &sum, sizeof sum);
      }
    }
    ++pixel;
  }
}

GW_WIDE void MaxPoolImage(const MaxPoolOp& op, const Windows& windows, const KernelArgs& args) {
  const auto& [batch, channels, height, width] = op.pooling;
  Image image{args.in(0), nullptr, nullptr, args.out()};
  if (op.backward) {
    image = {args.in(1), args.in(0), args.in(2), args.out()};
    std::fill_n(image.out, height.in * width.in * channels, 0.0f);
  }
  if (channels < 8) return MaxPoolAs<float>(op, windows, image);
  MaxPoolAs<Eight>(op, windows, image);
}

}  // namespace

// With AVX2 and lenet's 20 and 50 channels, oneDNN's is about ten times as slow.
// Each thread converts one image at a time, which stays in its cache.
std::unique_ptr<Kernel> MakeKernel(Device&, const MaxPoolOp& op, const Signature& signature) {
  const Pooling& p = op.pooling;
  Signature one = signature;
  for (Contents& input : one.inputs) input.count /= p.batch;
  one.outputs[0].count /= p.batch;
  const auto pool = [windows = WindowsOf(p)](const MaxPoolOp& op, const KernelArgs& args) {
    MaxPoolImage(op, windows, args);
  };
  const std::shared_ptr<Kernel> kernel =
      Converting(PlainKernel(op, pool), Widened(one), one, ConvertRun);
  const int parts = PartsFor(p.batch, p.height.in * p.width.in * p.channels);
  const size_t floats = kernel->needs().scratch;
  const auto run = [=](const MaxPoolOp& op, const KernelArgs& args) {
    ForParts(parts, op.pooling.batch, [&](int part, int64_t begin, int64_t end) {
      KernelArgs own = args;
      own.scratch += part * floats;
      for (int64_t image = begin; image < end; ++image) {
        for (size_t i = 0; i < own.inputs.size(); ++i)
          own.inputs[i] = args.in<char>(i) + image * one.inputs[i].bytes();
        own.outputs[0] = args.out<char>() + image * one.outputs[0].bytes();
        kernel->Run(own);
      }
    });
  };
  return PlainKernel(op, run, {parts * floats});
}

// oneDNN's divisor counts a window's reach past the padding, and ONNX's does not. So each thread
// runs the plain loops on some of the images.
std::unique_ptr<Kernel> MakeFloatKernel(Device&, const AveragePoolOp& op) {
  return PlainKernel(op, [](const AveragePoolOp& op, const KernelArgs& args) {
    const auto& [batch, channels, height, width] = op.pooling;
    const int64_t x = height.in * width.in * channels, y = height.out * width.out * channels;
    ForRanges(batch, x, [&](int64_t begin, int64_t end) {
      AveragePoolOp part = op;
      part.pooling.batch = end - begin;
      reference::Run(part, {{args.in(0) + begin * (op.backward ? y : x)},
                            {args.out() + begin * (op.backward ? x : y)}});
    });
  });
}

}  // namespace gradwire::cpu
