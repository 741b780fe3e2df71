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

// One image, a vector of channels at a time. The last vector overlaps the one before, and has no
// gradient where it does.
template <typename Vector>
[[gnu::always_inline]] inline void MaxPoolAs(const MaxPoolOp& op, const Windows& windows,
                                             const KernelArgs& args, int64_t image) {
  constexpr int64_t kLanes = std::is_same_v<Vector, Eight> ? 8 : 1;
  const int64_t channels = op.pooling.channels;
  const int64_t origin = image * op.pooling.height.in * op.pooling.width.in * channels;
  const float* x = args.in(op.backward ? 1 : 0) + origin;
  float* out = args.out() + (op.backward ? origin : 0);
  const float *gradients = args.in(0), *maxima = op.backward ? args.in(2) : nullptr;
  float numbers[kLanes];
  std::iota(numbers, numbers + kLanes, 0.0f);
  Vector lanes, value, best, gradient, sum;
  std::memcpy(&lanes, numbers, sizeof lanes);
  int64_t pixel = image * windows.size();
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

GW_WIDE void MaxPoolImage(const MaxPoolOp& op, const Windows& windows, const KernelArgs& args,
                          int64_t image) {
  const auto& [batch, channels, height, width] = op.pooling;
  const int64_t x = height.in * width.in * channels;
  if (op.backward) std::fill_n(args.out() + image * x, x, 0.0f);
  if (channels < 8) return MaxPoolAs<float>(op, windows, args, image);
  MaxPoolAs<Eight>(op, windows, args, image);
}

}  // namespace

// With AVX2 and lenet's 20 and 50 channels, oneDNN's is about ten times as slow.
std::unique_ptr<Kernel> MakeKernel(Device&, const MaxPoolOp& op) {
  return PlainKernel(op, [](const MaxPoolOp& op, const KernelArgs& args) {
    const Pooling& p = op.pooling;
    const Windows windows = WindowsOf(p);
    ForRanges(p.batch, p.height.in * p.width.in * p.channels, [&](int64_t begin, int64_t end) {
      for (int64_t image = begin; image < end; ++image) MaxPoolImage(op, windows, args, image);
    });
  });
}

// oneDNN's divisor counts a window's reach past the padding, and ONNX's does not. So each thread
// runs the plain loops on some of the images.
std::unique_ptr<Kernel> MakeKernel(Device&, const AveragePoolOp& op) {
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
