// oneDNN's batch normalization keeps its sums to itself, so they could not be shared by trainers.

#include "trainer/backend/batch_norm.h"
#include "trainer/backend/cpu/kernels.h"
#include "trainer/backend/cpu/loops.h"

namespace gradwire::cpu {
namespace {

// Four rows at a time, which loads and stores the sums a quarter as often.
GW_WIDE void AddChannelSums(const float* a, const float* b, int64_t rows, int64_t channels,
                            double* __restrict sums) {
  constexpr int kRows = 4;
  for (; rows >= kRows; rows -= kRows, a += kRows * channels, b += kRows * channels) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) {
      double sum = 0, products = 0;
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        sum += a[row * channels + c];
        products += double{a[row * channels + c]} * b[row * channels + c];
      }
      sums[c] += sum;
      sums[channels + c] += products;
    }
  }
  for (int64_t i = 0; i < rows * channels; ++i) {
    sums[i % channels] += a[i];
    sums[channels + i % channels] += double{a[i]} * b[i];
  }
}

GW_WIDE void ApplyLines(ChannelLines lines, const float* x, const float* dy, int64_t rows,
                        int64_t channels, float* out) {
  for (int64_t i = 0; i < rows * channels; i += channels) {
    if (dy == nullptr) {
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) out[i + c] = lines.At(c, x[i + c]);
    } else {
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c)
        out[i + c] = lines.At(c, x[i + c]) + dy[i + c] * lines.dy_factor[c];
    }
  }
}

void RunBatchNorm(const BatchNormOp& op, const KernelArgs& args) {
  const int64_t channels = op.channels;
  const BatchNormChannel channel(op, args);
  for (int64_t c = 0; c < channels; ++c) channel(c);
  ForRanges(op.rows, channels, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * channels;
    ApplyLines(channel.lines, args.in(op.backward ? 1 : 0) + first,
               op.backward ? args.in(0) + first : nullptr, end - begin, channels,
               args.out(op.backward ? 2 : 0) + first);
  });
}

}  // namespace

std::unique_ptr<Kernel> MakeKernel(Device&, const ChannelSumsOp& op) {
  const int parts = PartsFor(op.rows, op.channels);
  // In doubles, with each part on cache lines of its own.
  const size_t count = 2 * op.channels, stride = AlignedCount(count);
  const auto run = [=](const ChannelSumsOp& op, const KernelArgs& args) {
    double* partial = reinterpret_cast<double*>(args.scratch);
    ForParts(parts, op.rows, [&](int part, int64_t begin, int64_t end) {
      std::fill_n(partial + part * stride, count, 0.0);
      AddChannelSums(args.in(0) + begin * op.channels, args.in(1) + begin * op.channels,
                     end - begin, op.channels, partial + part * stride);
    });
    double* sums = args.out<double>();
    std::copy_n(partial, count, sums);
    for (int part = 1; part < parts; ++part) {
      std::transform(sums, sums + count, partial + part * stride, sums, std::plus<>());
    }
  };
  return PlainKernel(op, run, {2 * parts * stride});
}

std::unique_ptr<Kernel> MakeKernel(Device&, const BatchNormOp& op) {
  return PlainKernel(op, RunBatchNorm, {ChannelLines::kFloatsPerChannel * op.channels});
}

std::unique_ptr<Kernel> MakeKernel(Device&, const NormalizeOp& op) {
  return PlainKernel(op, [](const NormalizeOp& op, const KernelArgs& args) {
    ForRanges(op.rows, op.width, [&](int64_t begin, int64_t end) {
      const int64_t first = begin * op.width;
      reference::Run(
          NormalizeOp{end - begin, op.width, op.epsilon, op.backward},
          {{args.in(0) + first, args.in(op.backward ? 1 : 0) + first}, {args.out() + first}});
    });
  });
}

std::unique_ptr<Kernel> MakeKernel(Device& device, const SoftmaxOp& op) {
  if (!op.backward) return PrimitiveKernel(MakeSoftmax(device, op), {DNNL_ARG_SRC}, {DNNL_ARG_DST});
  return PrimitiveKernel(MakeSoftmax(device, op), {DNNL_ARG_DIFF_DST, DNNL_ARG_DST},
                         {DNNL_ARG_DIFF_SRC});
}

}  // namespace gradwire::cpu
