#include "trainer/ops/moves.h"

#include "trainer/backend/cpu/kernels.h"
#include "trainer/backend/cpu/loops.h"

namespace gradwire::cpu {
namespace {

constexpr int64_t kColumns = 512;

// Up to kColumns columns of a SumOp's matrix.
GW_WIDE void SumColumns(const SumOp& op, const float* x, int64_t columns, float* out) {
  double sums[kColumns];
  std::fill_n(sums, columns, 0.0);
  if (op.axis.inner == 1) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < op.axis.size; ++i) sum += x[i];
    sums[0] = sum;
  } else {
    for (int64_t i = 0; i < op.axis.size; ++i, x += op.axis.inner) {
      for (int64_t c = 0; c < columns; ++c) sums[c] += x[c];
    }
  }
  for (int64_t c = 0; c < columns; ++c) out[c] = sums[c] * op.scale;
}

bool IsTransposition(const CopyOp& op) {
  return ElementCount(op.shape) == op.viewed && op.scale == 1 && op.strides.back() > 1 &&
         *std::min_element(op.strides.begin(), op.strides.end()) > 0;
}

}  // namespace

std::unique_ptr<Kernel> MakeFloatKernel(Device&, const SumOp& op) {
  return PlainKernel(op, [](const SumOp& op, const KernelArgs& args) {
    const int64_t size = op.axis.size, inner = op.axis.inner, strips = (inner - 1) / kColumns + 1;
    ForRanges(op.axis.outer * strips, size * inner / strips, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t matrix = i / strips, column = i % strips * kColumns;
        SumColumns(op, args.in(0) + matrix * size * inner + column,
                   std::min(kColumns, inner - column), args.out() + matrix * inner + column);
      }
    });
  });
}

std::unique_ptr<Kernel> MakeFloatKernel(Device& device, const CopyOp& op) {
  if (IsTransposition(op)) {
    const Dims strides = StridesInOrder(op.shape, RowMajor(op.shape.size()));
    const Desc viewed = Describe(op.shape, op.strides), dense = Describe(op.shape, strides);
    return PrimitiveKernel(
        op.scatter ? MakeReorder(device, dense, viewed) : MakeReorder(device, viewed, dense),
        {DNNL_ARG_FROM}, {DNNL_ARG_TO});
  }
  return PlainKernel(op, [](const CopyOp& op, const KernelArgs& args) {
    const int64_t count = ElementCount(op.shape), width = op.shape.back();
    if (op.scatter && count < op.viewed) std::fill_n(args.out(), op.viewed, 0.0f);
    ForRanges(count / width, width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) CopyRow(op, row, args.in(0), args.out());
    });
  });
}

}  // namespace gradwire::cpu
