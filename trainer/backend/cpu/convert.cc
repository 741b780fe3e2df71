#include "trainer/backend/cpu/convert.h"

#include "trainer/backend/cpu/kernels.h"
#include "trainer/backend/cpu/loops.h"

namespace gradwire::cpu {
namespace {

GW_WIDE void Narrow(const float* __restrict from, BFloat16* __restrict to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) Store(from[i], to[i]);
}

GW_WIDE void Widen(const BFloat16* __restrict from, float* __restrict to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = Load(from[i]);
}

}  // namespace

void ConvertRun(const void* from, void* to, DType to_type, int64_t count) {
  if (to_type == DType::kBFloat16) {
    Narrow(static_cast<const float*>(from), static_cast<BFloat16*>(to), count);
  } else {
    Widen(static_cast<const BFloat16*>(from), static_cast<float*>(to), count);
  }
}

void ConvertInParallel(const void* from, void* to, DType to_type, int64_t count) {
  const size_t from_size = SizeOf(to_type == DType::kFloat32 ? DType::kBFloat16 : DType::kFloat32);
  ForRanges(count, 1, [&](int64_t begin, int64_t end) {
    ConvertRun(static_cast<const char*>(from) + begin * from_size,
               static_cast<char*>(to) + begin * SizeOf(to_type), to_type, end - begin);
  });
}

std::unique_ptr<Kernel> MakeKernel(Device&, const RoundOp& op, const Signature&) {
  return PlainKernel(op, [](const RoundOp& op, const KernelArgs& args) {
    for (size_t i = 0; i < op.counts.size(); ++i)
      ConvertInParallel(args.inputs[i], args.outputs[i], DType::kBFloat16, op.counts[i]);
  });
}

}  // namespace gradwire::cpu
