// The parts of a batch normalization that work on sums. oneDNN's own keeps its sums to itself, so
// they could not be shared by trainers.

#include "trainer/backend/batch_norm.h"

#include "trainer/backend/cpu/kernels.h"

namespace gradwire::cpu {

std::unique_ptr<Kernel> MakeFloatKernel(Device&, const ChannelTotalsOp& op) {
  return PlainKernel(op, [](const ChannelTotalsOp& op, const KernelArgs& args) {
    const auto [samples, pixels, channels] = op.images;
    const ChannelSums sums{args.in<double>(0), channels}, x_sums{args.in<double>(3), channels};
    const float *gate = args.in(1), *dpooled = args.in(2);
    double* totals = args.out<double>();
    std::fill_n(totals, 2 * channels, 0.0);
    for (int64_t sample = 0, i = 0; sample < samples; ++sample) {
      for (int64_t c = 0; c < channels; ++c, ++i) {
        const SumPair term =
            GatedSums(sums.At(sample, c), gate ? gate[i] : 1, dpooled ? dpooled[i] : 0,
                      dpooled ? x_sums.At(sample, c).plain / pixels : 0);
        totals[c] += term.plain;
        totals[channels + c] += term.weighted;
      }
    }
  });
}

std::unique_ptr<Kernel> MakeFloatKernel(Device&, const BatchNormOp& op) {
  const auto run = [](const BatchNormOp& op, const KernelArgs& args) {
    const int64_t channels = op.images.channels;
    const BatchNormChannel channel(op, args);
    double* totals = reinterpret_cast<double*>(args.scratch);
    std::fill_n(totals, 2 * channels, 0.0);
    for (int64_t group = 0; group < op.groups; ++group) {
      std::transform(totals, totals + 2 * channels, channel.sums.data + group * 2 * channels,
                     totals, std::plus<>());
    }
    for (int64_t c = 0; c < channels; ++c) channel.Finish(c, {totals[c], totals[channels + c]});
  };
  return PlainKernel(op, run, {Contents(2 * op.images.channels, DType::kFloat64).floats()});
}

std::unique_ptr<Kernel> MakeFloatKernel(Device&, const NormalizedSumsOp& op) {
  return PlainKernel(op, [](const NormalizedSumsOp& op, const KernelArgs& args) {
    const int64_t channels = op.images.channels;
    const ChannelSums sums{args.in<double>(0), channels};
    float* out = args.out();
    for (int64_t sample = 0; sample < op.images.samples; ++sample) {
      for (int64_t c = 0; c < channels; ++c)
        *out++ = NormalizedSum(op, Line::Of(args.in(1), channels, c), sums.At(sample, c));
    }
  });
}

}  // namespace gradwire::cpu
