// The arithmetic of single elements, which the back ends share, on the host and on a GPU.

#pragma once

#include <cmath>
#include <cstdint>

#include "common/base/portable.h"
#include "common/base/random.h"

namespace gradwire {

// What a kernel knows of the step that it runs in.
struct StepInfo {
  // Decides dropout.
  uint64_t key = 0;
  // This trainer has `rows` samples of the global batch, from `first` on.
  int64_t first = 0;
  int64_t rows = 0;
  int64_t global_rows = 0;
};

// A tensor seen as [outer, size, inner].
struct Around {
  int64_t outer = 1;
  int64_t size = 1;
  int64_t inner = 1;

  GW_PORTABLE int64_t count() const { return outer * size * inner; }
};

// A window's sweep along one axis.
struct Sweep {
  int64_t in = 1;
  int64_t out = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t padding_end = 0;
  int64_t dilation = 1;

  GW_PORTABLE int64_t span() const { return (kernel - 1) * dilation + 1; }
  // Where tap `k` of output `o` reads.
  GW_PORTABLE int64_t Source(int64_t o, int64_t k) const {
    return o * stride - padding + k * dilation;
  }
  GW_PORTABLE bool Inside(int64_t source) const { return source >= 0 && source < in; }
  // How many values the mean at output `o` divides by.
  GW_PORTABLE int64_t Taps(int64_t o, bool count_padding) const {
    int64_t taps = 0;
    for (int64_t k = 0; k < kernel; ++k) {
      taps += count_padding ? Source(o, k) < in + padding_end : Inside(Source(o, k));
    }
    return taps;
  }
};

// Over images [batch, height, width, channels]. Each window has a tap inside the image.
struct Pooling {
  int64_t batch = 0;
  int64_t channels = 0;
  Sweep height;
  Sweep width;
};

enum class Loss { kCrossEntropy, kBceWithLogits, kMse };

// Numbered as v1::Binary::Function.
enum class Arithmetic { kAdd = 1, kSub, kMul, kDiv };

template <typename T>
GW_PORTABLE T Combine(Arithmetic arithmetic, T a, T b) {
  if (arithmetic == Arithmetic::kAdd) return a + b;
  if (arithmetic == Arithmetic::kSub) return a - b;
  return arithmetic == Arithmetic::kMul ? a * b : a / b;
}

// A NaN passes through each of these, so that a run that has diverged shows it.
struct Function {
  // Numbered as v1::Unary::Function.
  enum Kind {
    kRelu = 1,
    kLeakyRelu,
    kGelu,
    kGeluTanh,
    kSigmoid,
    kTanh,
    kErf,
    kExp,
    kLog,
    kSqrt,
    kAbs,
    kPow,
    kClip,
    kElu,
    kSoftplus,
    kHardSigmoid,
  };

  Kind kind = kRelu;
  float alpha = 0;
  float beta = 0;

  GW_PORTABLE bool SlopeUsesOutput() const {
    return kind == kRelu || kind == kSigmoid || kind == kTanh || kind == kExp || kind == kSqrt;
  }

  template <typename T>
  GW_PORTABLE T Of(T x) const {
    switch (kind) {
      case kRelu:
        return x <= 0 ? 0 : x;
      case kLeakyRelu:
        return x <= 0 ? alpha * x : x;
      case kGelu:
        return x * (1 + std::erf(x * T(M_SQRT1_2))) / 2;
      case kGeluTanh:
        return x * (1 + GeluTanh(x)) / 2;
      case kSigmoid:
        return Sigmoid(x);
      case kTanh:
        return std::tanh(x);
      case kErf:
        return std::erf(x);
      case kExp:
        return std::exp(x);
      case kLog:
        return std::log(x);
      case kSqrt:
        return std::sqrt(x);
      case kAbs:
        return std::fabs(x);
      case kPow:
        return alpha == 2 ? x * x : std::pow(x, T(alpha));
      case kClip:
        return Clip<T>(x, alpha, beta);
      case kElu:
        return x <= 0 ? alpha * std::expm1(x) : x;
      case kSoftplus:
        return Softplus(x);
      case kHardSigmoid:
        return Clip<T>(alpha * x + beta, 0, 1);
    }
    return x;
  }

  // The gradient of the input, from that of the output. `v` is as SlopeUsesOutput says.
  template <typename T>
  GW_PORTABLE T Back(T dy, T v) const {
    switch (kind) {
      case kRelu:
        return v <= 0 ? 0 : dy;
      case kLeakyRelu:
        return v <= 0 ? alpha * dy : dy;
      case kGelu:
        return dy * (1 + std::erf(v * T(M_SQRT1_2)) + v * T(kRoot2OverPi) * std::exp(-v * v / 2)) /
               2;
      case kGeluTanh: {
        const T t = GeluTanh(v);
        return dy * (1 + t + v * (1 - t * t) * T(kRoot2OverPi) * (1 + 3 * T(kCubic) * v * v)) / 2;
      }
      case kSigmoid:
        return dy * v * (1 - v);
      case kTanh:
        return dy * (1 - v * v);
      case kErf:
        return dy * T(M_2_SQRTPI) * std::exp(-v * v);
      case kExp:
        return dy * v;
      case kLog:
        return dy / v;
      case kSqrt:
        return dy / (2 * v);
      case kAbs:
        return v < 0 ? -dy : v > 0 ? dy : 0;
      case kPow:
        return alpha == 0 ? 0 : dy * alpha * (alpha == 2 ? v : std::pow(v, T(alpha) - 1));
      case kClip:
        return v < alpha || v > beta ? 0 : dy;
      case kElu:
        return v <= 0 ? dy * alpha * std::exp(v) : dy;
      case kSoftplus:
        return dy * Sigmoid(v);
      case kHardSigmoid:
        return alpha * v + beta <= 0 || alpha * v + beta >= 1 ? 0 : alpha * dy;
    }
    return dy;
  }

  template <typename T>
  static GW_PORTABLE T Sigmoid(T x) {
    return 1 / (1 + std::exp(-x));
  }
  template <typename T>
  static GW_PORTABLE T Softplus(T x) {
    return (x <= 0 ? 0 : x) + std::log1p(std::exp(-std::fabs(x)));
  }

 private:
  static constexpr double kRoot2OverPi = M_2_SQRTPI * M_SQRT1_2, kCubic = 0.044715;

  template <typename T>
  static GW_PORTABLE T GeluTanh(T x) {
    return std::tanh(T(kRoot2OverPi) * (x + T(kCubic) * x * x * x));
  }
  template <typename T>
  static GW_PORTABLE T Clip(T x, T low, T high) {
    x = x < low ? low : x;
    return x > high ? high : x;
  }
};

// What dropout multiplies element `index` of a tensor around its samples by. `axis` has the
// fields of an Around.
template <typename Axis>
GW_PORTABLE float DropoutFactor(uint64_t key, float ratio, const Axis& axis, int64_t first_sample,
                                int64_t index) {
  const int64_t row = index / axis.inner, sample = first_sample + row % axis.size;
  const uint64_t place = (sample * axis.outer + row / axis.size) * axis.inner + index % axis.inner;
  return (RandomAt(key, place) >> 40) < ratio * 0x1p24f ? 0 : 1 / (1 - ratio);
}

// One channel of a batch normalization. Its sums are doubles, in which the squares of floats are
// exact, so the variance survives the subtraction and hardly depends on how the batch is divided.
struct Moments {
  GW_PORTABLE Moments(double sum, double squares, double count, float epsilon)
      : count(count),
        mean(sum / count),
        variance(squares / count < mean * mean ? 0 : squares / count - mean * mean),
        inverse(1 / std::sqrt(variance + epsilon)) {}

  // A single value has no unbiased estimate, and counts as a variance of 0.
  GW_PORTABLE double Unbiased() const { return count > 1 ? variance * count / (count - 1) : 0; }
  // The sum of dy times the normalized x.
  GW_PORTABLE double ScaleGradient(double dy_sum, double dy_x_sum) const {
    return (dy_x_sum - mean * dy_sum) * inverse;
  }

  double count;
  double mean;
  double variance;
  // Of the standard deviation.
  double inverse;
};

// How many values a channel's sums are over, when this trainer has `rows` of them.
GW_PORTABLE int64_t SummedRows(int64_t rows, bool global, const StepInfo& step) {
  return global ? rows / step.rows * step.global_rows : rows;
}

GW_PORTABLE float Blend(float running, double batch, float momentum) {
  return (1 - double{momentum}) * running + momentum * batch;
}

// For the losses that compare element with element.
GW_PORTABLE double ElementLoss(Loss loss, double x, double label) {
  return loss == Loss::kMse ? (x - label) * (x - label) : Function::Softplus(x) - x * label;
}
GW_PORTABLE double ElementLossSlope(Loss loss, double x, double label) {
  return loss == Loss::kMse ? 2 * (x - label) : Function::Sigmoid(x) - label;
}

}  // namespace gradwire
