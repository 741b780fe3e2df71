// The operators of proto/program.proto with every size worked out, which is all that a back end
// sees of them.

#pragma once

#include <cstdint>
#include <variant>

namespace gradwire {

// A window's sweep along one axis.
struct Sweep {
  int64_t in = 0;
  int64_t out = 0;
  int64_t kernel = 0;
  int64_t stride = 1;
  int64_t padding = 0;

  // Where tap `k` of output `o` reads. It is in the padding if outside [0, in).
  int64_t Source(int64_t o, int64_t k) const { return o * stride - padding + k; }
};

// Inputs: x, weight, and bias if `has_bias`.
struct LinearOp {
  int64_t rows = 0;
  int64_t in = 0;
  int64_t out = 0;
  bool has_bias = false;
};

// Inputs: x, weight, and bias if `has_bias`.
struct ConvOp {
  int64_t batch = 0;
  int64_t in_channels = 0;
  int64_t out_channels = 0;
  Sweep height;
  Sweep width;
  bool has_bias = false;
};

struct ReluOp {
  int64_t count = 0;
};

struct MaxPoolOp {
  int64_t batch = 0;
  int64_t channels = 0;
  Sweep height;
  Sweep width;
};

// `spatial` is the product of the axes after the second.
struct FlattenOp {
  int64_t batch = 0;
  int64_t channels = 0;
  int64_t spatial = 0;
};

using Op = std::variant<LinearOp, ConvOp, ReluOp, MaxPoolOp, FlattenOp>;

}  // namespace gradwire
