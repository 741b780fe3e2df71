// The optimizers, with the arithmetic of common/optimizer/kernels.cc in the same order, and so with
// the same bits.

#pragma once

#include "common/optimizer/rules.h"
#include "trainer/backend/cuda/bodies/grids.h"

namespace gradwire::cuda {

// Some elements of one tensor, with their UpdateRule in a form that a kernel can read.
struct Piece {
  enum Kind { kAssign, kSgd, kAdam, kAdagrad, kFtrl };

  // Updates the two states, of which it may use none, and returns the new weight.
  GW_PORTABLE float Step(float weight, float given, float& first, float& second) const {
    if (kind == kAssign) return given;
    float g = scale * (given * gradient.weight);
    if (weight_decay != 0) g += weight_decay * weight;
    if (kind == kSgd) {
      if (sgd.momentum == 0) return weight - lr * g;
      first = sgd.momentum * first + g;
      return weight - lr * (sgd.nesterov ? g + sgd.momentum * first : first);
    }
    if (kind == kAdam) {
      first += adam.mean_gain * (g - first);
      second = adam.square_keep * second + adam.square_gain * (g * g);
      return adam.shrink * weight -
             lr * (first / (std::sqrt(second) / adam.root_correction + adam.eps));
    }
    const float old_sum = first;
    first += g * g;
    const float root = std::sqrt(first);
    if (kind == kAdagrad) return weight - lr * (g / (root + adagrad.eps));
    second = (old_sum == 0 ? -ftrl.beta * weight : second) + lr * g -
             (root - std::sqrt(old_sum)) * weight;
    if (!(std::fabs(second) > ftrl.l1)) return 0;
    return (std::copysign(ftrl.l1, second) - second) / (root + (ftrl.beta + ftrl.l2));
  }

  // Updates `kWidth` elements, and returns whether they are finite.
  template <int kWidth>
  GW_PORTABLE bool Update(int64_t index) const {
    using Floats = Pack<float, kWidth>;
    const Floats given = Floats::At(gradient.values, index);
    Floats values = Floats::At(weights, index);
    Floats first = slots[0] ? Floats::At(slots[0], index) : Floats{};
    Floats second = slots[1] ? Floats::At(slots[1], index) : Floats{};
    bool finite = true;
    GW_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      values.elements[i] = Step(values[i], given[i], first.elements[i], second.elements[i]);
      finite &= std::isfinite(values[i]) && std::isfinite(first[i]) && std::isfinite(second[i]);
    }
    values.WriteTo(weights, index);
    if (slots[0]) first.WriteTo(slots[0], index);
    if (slots[1]) second.WriteTo(slots[1], index);
    return finite || kind == kAssign;
  }

  WeightedGradient gradient;
  float* weights;
  float* slots[kMaxSlots];
  int64_t size;
  // The first so many are updated four at a time.
  int64_t packed = 0;
  // Which of the Updater's blocks it is of.
  int64_t block = 0;

  Kind kind = kAssign;
  float lr = 0, weight_decay = 0, scale = 1;
  Sgd sgd = {};
  Adam adam = {};
  Adagrad adagrad = {};
  Ftrl ftrl = {};
};

// kThreads calls for each piece.
struct UpdatePieces {
  GW_PORTABLE void operator()(int64_t index) const {
    const Piece piece = pieces[index / kThreads];
    const int64_t thread = index % kThreads;
    bool finite = true;
    for (int64_t i = 4 * thread; i < piece.packed; i += int64_t{4} * kThreads)
      finite &= piece.Update<4>(i);
    for (int64_t i = piece.packed + thread; i < piece.size; i += kThreads)
      finite &= piece.Update<1>(i);
    if (!finite) spoiled[piece.block] = 1;
  }

  const Piece* pieces;
  // By block. They start as zeros.
  int32_t* spoiled;
};

// kSums calls for each piece. Element i goes to sum i % kSums, as it does on the host.
struct SumSquares {
  static constexpr int kSums = 16, kAhead = 16;

  GW_PORTABLE void operator()(int64_t index) const {
    const WeightedGradient gradient = pieces[index / kSums].gradient;
    double sum = 0;
    const Lane lane{.first = index % kSums, .end = pieces[index / kSums].size, .step = kSums};
    lane.ForEachRow<kAhead>([&](int64_t i) { return gradient.values[i]; },
                            [&](int64_t, float value) {
                              const double merged = value * gradient.weight;
                              sum += merged * merged;
                            });
    sums[index] = sum;
  }

  const Piece* pieces;
  double* sums;
};

}  // namespace gradwire::cuda
