// What a back end computes. The operators of proto/program.proto and their gradients come down to
// these, with every size worked out. Each comment gives "inputs -> outputs", with dx for the
// gradient of x. An operand marked "?" may be absent, and then has no elements.
//
// Tensors are dense and row-major. Unless a comment says otherwise each is float32 or bf16, as its
// buffer says; a bias is always float32. A kernel computes in float32 or better, and rounds what it
// stores.

#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "trainer/ops/batch_norm_ops.h"
#include "trainer/ops/dtype.h"
#include "trainer/ops/formulas.h"

namespace gradwire {

using Sizes = std::vector<int64_t>;

// a [batches, m, k], b [batches, k, n], and bias [n] if `has_bias` -> [batches, m, n]. The matrices
// of a transposed operand are stored with their two axes swapped. a and b have one type.
struct ProductOp {
  int64_t batches = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool transpose_a = false;
  bool transpose_b = false;
  bool has_bias = false;
  // Applied last.
  std::optional<Function> activation;
};

// Images are [batch, height, width, channels], and weights [out, in / groups, height, width]. The
// first two inputs have one type.
struct ConvOp {
  enum Pass {
    // x, weights, and bias if `has_bias` -> y.
    kForward,
    // dy, weights -> dx.
    kData,
    // dy, x -> dweights.
    kWeights,
  };

  Pass pass = kForward;
  int64_t batch = 0;
  int64_t groups = 1;
  int64_t in_channels = 0;
  int64_t out_channels = 0;
  Sweep height;
  Sweep width;
  bool has_bias = false;
};

// x -> y, saved; the kernel says how large `saved` is. Backward: dy, x, y, saved -> dx.
struct MaxPoolOp {
  Pooling pooling;
  bool backward = false;
};

// x -> y. Backward: dy -> dx.
struct AveragePoolOp {
  Pooling pooling;
  bool count_padding = false;
  bool backward = false;
};

// Gives each row of x [rows, width] a mean of 0 and a variance of 1. Backward: dy, x -> dx.
struct NormalizeOp {
  int64_t rows = 0;
  int64_t width = 0;
  float epsilon = 0;
  bool backward = false;
};

// x -> y, along the middle axis. Backward: dy, y -> dx.
struct SoftmaxOp {
  Around axis;
  bool log = false;
  bool backward = false;
};

// x -> y. Backward: dy, and y if SlopeUsesOutput or else x -> dx.
struct UnaryOp {
  Function function;
  int64_t count = 0;
  bool backward = false;
};

// a, b -> `shape`. An operand's stride is 0 where it is broadcast, and it is dense otherwise.
struct BinaryOp {
  Arithmetic arithmetic = Arithmetic::kAdd;
  Sizes shape;
  Sizes a_strides;
  Sizes b_strides;
  // Applied last.
  bool relu = false;
};

// x -> y, or dy -> dx. The middle axis holds the samples if `batched`, and has size 1 otherwise.
struct DropoutOp {
  Around axis;
  bool batched = false;
  float ratio = 0;
  uint64_t key = 0;
};

// x [outer, size, inner] -> [outer, inner], times `scale`.
struct SumOp {
  Around axis;
  float scale = 1;
};

// x [viewed] -> `shape`: the elements at offset + index * strides, times `scale`. With `scatter` it
// goes the other way, no stride is 0, and the elements that it does not reach become 0.
struct CopyOp {
  Sizes shape;
  Sizes strides;
  int64_t offset = 0;
  int64_t viewed = 0;
  bool scatter = false;
  float scale = 1;
};

// Each float32 input [its count] -> the same in bf16.
struct RoundOp {
  static constexpr size_t kMaxTensors = 8;

  Sizes counts;
};

// Each input [outer, its width] -> [outer, all the widths].
struct ConcatOp {
  int64_t outer = 0;
  Sizes widths;
};

// x [outer, size, inner], int64 ids [count] in [0, size) -> [outer, count, inner].
// Backward: dy, ids, their positions sorted by id and then by position -> dx.
struct GatherOp {
  Around axis;
  int64_t count = 0;
  bool backward = false;
};

// x [rows, width], labels, and for cross entropy the softmax of x -> doubles [rows] with each row's
// loss, and dx? for the mean loss over the global batch. The labels are
// int64 classes [rows] for cross entropy, and otherwise have the shape of x.
struct LossOp {
  Loss loss = Loss::kCrossEntropy;
  int64_t rows = 0;
  int64_t width = 0;
};

using Op = std::variant<ProductOp, ConvOp, MaxPoolOp, AveragePoolOp, ChannelSumsOp, ChannelTotalsOp,
                        BatchNormOp, NormalizedSumsOp, AffineOp, AffineGradientOp, NormGradientOp,
                        NormalizeOp, SoftmaxOp, UnaryOp, BinaryOp, DropoutOp, SumOp, CopyOp,
                        RoundOp, ConcatOp, GatherOp, LossOp>;

// Whether an output may take the place of an input of its type and size, element by element.
inline bool MayOverwrite(const Op& op, size_t output, size_t input) {
  if (std::holds_alternative<BinaryOp>(op)) return true;
  if (std::holds_alternative<AffineGradientOp>(op)) return output == 1 && input < 2;
  return input == 0 &&
         (std::holds_alternative<UnaryOp>(op) || std::holds_alternative<AffineOp>(op) ||
          std::holds_alternative<NormGradientOp>(op));
}

// The types and sizes of one instruction's operands.
struct Signature {
  std::vector<Contents> inputs;
  std::vector<Contents> outputs;

  size_t bytes() const {
    size_t total = 0;
    for (const Contents& input : inputs) total += input.bytes();
    for (const Contents& output : outputs) total += output.bytes();
    return total;
  }
};

}  // namespace gradwire
