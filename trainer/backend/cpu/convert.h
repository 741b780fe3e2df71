// Between bf16 in memory and the float32 that the loops compute in.

#pragma once

#include "common/tensor/half.h"
#include "trainer/backend/backend.h"

namespace gradwire::cpu {

// A `Convert` on one thread, and on all.
void ConvertRun(const void* from, void* to, DType to_type, int64_t count);
void ConvertInParallel(const void* from, void* to, DType to_type, int64_t count);

// A few elements of an operand of either type, as floats that stay in the nearest cache.
class Chunk {
 public:
  static constexpr int64_t kMaxCount = 1024;

  const float* Read(const KernelArgs& args, size_t input, int64_t first, int64_t count) {
    if (args.signature->inputs[input].type == DType::kFloat32) return args.in(input) + first;
    ConvertRun(args.in<BFloat16>(input) + first, floats_, DType::kFloat32, count);
    return floats_;
  }

  // Calls `fill(float*)` for these elements of the first output.
  template <typename Fill>
  [[gnu::always_inline]] void Write(const KernelArgs& args, int64_t first, int64_t count,
                                    const Fill& fill) {
    const bool direct = args.signature->outputs[0].type == DType::kFloat32;
    fill(direct ? args.out() + first : floats_);
    if (!direct) ConvertRun(floats_, args.out<BFloat16>() + first, DType::kBFloat16, count);
  }

 private:
  alignas(64) float floats_[kMaxCount];
};

}  // namespace gradwire::cpu
