// Computes a convolution on the host, from cuDNN's own description of an execution plan.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace gradwire::emulator {

class Convolution {
 public:
  // Indices into `tensors()`.
  enum Role { kX, kWeights, kY };

  struct Tensor {
    int64_t count() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }
    size_t bytes() const { return count() * (bf16 ? 2 : 4); }
    int64_t At(int64_t n, int64_t c, int64_t h, int64_t w) const {
      return n * strides[0] + c * strides[1] + h * strides[2] + w * strides[3];
    }

    int64_t id = 0;
    bool bf16 = false;
    size_t alignment = 0;
    // The channels come second, whatever the layout in memory.
    std::array<int64_t, 4> sizes{}, strides{};
  };

  // Takes a plan's CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION.
  explicit Convolution(const std::string& plan);

  const std::array<Tensor, 3>& tensors() const { return tensors_; }

  // Sums in double precision and rounds once. With `tf32`, it first rounds the inputs to TF32.
  void Compute(const std::array<void*, 3>& data, bool tf32) const;

 private:
  std::array<Tensor, 3> tensors_;
  Role output_ = kY;
  std::array<int64_t, 2> padding_{}, stride_{}, dilation_{};
};

}  // namespace gradwire::emulator
