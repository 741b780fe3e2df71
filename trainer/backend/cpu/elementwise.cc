#include <optional>

#include "trainer/backend/cpu/kernels.h"
#include "trainer/backend/cpu/loops.h"
#include "trainer/ops/moves.h"

namespace gradwire::cpu {
namespace {

// The functions that the compiler cannot vectorize and oneDNN can.
std::optional<dnnl::algorithm> AlgorithmOf(Function::Kind kind) {
  using enum dnnl::algorithm;
  if (kind == Function::kGelu) return eltwise_gelu_erf;
  if (kind == Function::kGeluTanh) return eltwise_gelu_tanh;
  if (kind == Function::kSigmoid) return eltwise_logistic_use_dst_for_bwd;
  if (kind == Function::kTanh) return eltwise_tanh_use_dst_for_bwd;
  return {};
}

// `v` is null going forward. A kind that is known here leaves no branch in the loop.
[[gnu::always_inline]] inline void Map(const Function& f, const float* in, const float* v,
                                       int64_t count, float* out) {
  if (v == nullptr) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = f.Of(in[i]);
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = f.Back(in[i], v[i]);
  }
}

GW_WIDE void MapRun(Function f, const float* in, const float* v, int64_t count, float* out) {
  if (f.kind == Function::kRelu) return Map({Function::kRelu}, in, v, count, out);
  if (f.kind == Function::kLeakyRelu)
    return Map({Function::kLeakyRelu, f.alpha}, in, v, count, out);
  if (f.kind == Function::kClip) return Map({Function::kClip, f.alpha, f.beta}, in, v, count, out);
  for (int64_t i = 0; i < count; ++i) out[i] = v == nullptr ? f.Of(in[i]) : f.Back(in[i], v[i]);
}

// A run of an operand: its elements, or one that is repeated.
struct Operand {
  const float* data;
  bool repeated;
};

template <Arithmetic kArithmetic>
[[gnu::always_inline]] inline void Zip(Operand a, Operand b, int64_t count, float* out) {
  const float a0 = a.data[0], b0 = b.data[0];
  if (a.repeated) {  // NOLINT: the check does not look inside OpenMP loops.
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = Combine(kArithmetic, a0, b.data[i]);
  } else if (b.repeated) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = Combine(kArithmetic, a.data[i], b0);
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = Combine(kArithmetic, a.data[i], b.data[i]);
  }
}

// The output's elements from `begin` to `end`.
GW_WIDE void ZipRange(const BinaryOp& op, const KernelArgs& args, int64_t begin, int64_t end) {
  using enum Arithmetic;
  const int64_t width = op.shape.back();
  Chunk chunks[2], result;
  while (begin < end) {
    const int64_t row = begin / width, column = begin % width;
    const int64_t count = std::min({end - begin, width - column, Chunk::kMaxCount});
    const auto operand = [&](int input, const Sizes& strides) {
      const int64_t first = RowOffset(op.shape, strides, row) + column * strides.back();
      const bool repeated = strides.back() == 0;
      return Operand{chunks[input].Read(args, input, first, repeated ? 1 : count), repeated};
    };
    const Operand a = operand(0, op.a_strides), b = operand(1, op.b_strides);
    result.Write(
        args, begin, count, [&](float* out) __attribute__((always_inline)) {
          if (op.arithmetic == kAdd) Zip<kAdd>(a, b, count, out);
          if (op.arithmetic == kSub) Zip<kSub>(a, b, count, out);
          if (op.arithmetic == kMul) Zip<kMul>(a, b, count, out);
          if (op.arithmetic == kDiv) Zip<kDiv>(a, b, count, out);
          if (op.relu) Map({Function::kRelu}, out, nullptr, count, out);
        });
    begin += count;
  }
}

void MapRange(const UnaryOp& op, const KernelArgs& args, int64_t begin, int64_t end) {
  Chunk first, second, result;
  for (; begin < end; begin += Chunk::kMaxCount) {
    const int64_t count = std::min(end - begin, Chunk::kMaxCount);
    const float* in = first.Read(args, 0, begin, count);
    const float* v = op.backward ? second.Read(args, 1, begin, count) : nullptr;
    result.Write(args, begin, count, [&](float* out) { MapRun(op.function, in, v, count, out); });
  }
}

std::unique_ptr<Kernel> EltwiseKernel(Device& device, dnnl::algorithm algorithm,
                                      const UnaryOp& op) {
  Primitive primitive = MakeEltwise(device, algorithm, op);
  if (!op.backward) return PrimitiveKernel(std::move(primitive), {DNNL_ARG_SRC}, {DNNL_ARG_DST});
  return PrimitiveKernel(
      std::move(primitive),
      {DNNL_ARG_DIFF_DST, op.function.SlopeUsesOutput() ? DNNL_ARG_DST : DNNL_ARG_SRC},
      {DNNL_ARG_DIFF_SRC});
}

}  // namespace

std::unique_ptr<Kernel> MakeKernel(Device& device, const UnaryOp& op, const Signature& signature) {
  if (const auto algorithm = AlgorithmOf(op.function.kind))
    return InFloat32(EltwiseKernel(device, *algorithm, op), signature);
  return PlainKernel(op, [](const UnaryOp& op, const KernelArgs& args) {
    ForRanges(op.count, 1, [&](int64_t begin, int64_t end) { MapRange(op, args, begin, end); });
  });
}

std::unique_ptr<Kernel> MakeKernel(Device&, const BinaryOp& op, const Signature&) {
  return PlainKernel(op, [](const BinaryOp& op, const KernelArgs& args) {
    ForRanges(ElementCount(op.shape), 1,
              [&](int64_t begin, int64_t end) { ZipRange(op, args, begin, end); });
  });
}

}  // namespace gradwire::cpu
