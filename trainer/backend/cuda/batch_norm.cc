#include "trainer/backend/cuda/kernels.h"
#include "trainer/backend/cuda/tiling.h"

namespace gradwire::cuda {
namespace {

Around ShapeOf(const Images& images) { return {images.samples, images.pixels, images.channels}; }

// A kernel whose first output is each sample's sums, from the source that `make(args)` gives.
template <typename Access, typename MakeSource>
std::unique_ptr<Kernel> SummingKernel(Device& device, const Images& images, MakeSource make) {
  const Reduction reduction(ShapeOf(images), Access::kWidth);
  const auto run = [&device, reduction, make](const Images& images, const KernelArgs& args) {
    reduction.Run(device, make(args), PairSink{images.channels, args.out<double>()}, args);
  };
  return PlainKernel(images, run, {reduction.scratch()});
}

// A kernel that goes over the images with the body that `make(args)` gives.
template <typename Access, typename MakeBody>
std::unique_ptr<Kernel> MappingKernel(Device& device, const Images& images, MakeBody make) {
  return PlainKernel(
      TilingOf(ShapeOf(images), Access::kWidth),
      [&device, make](const Tiling& tiling, const KernelArgs& args) {
        device.Run(Tiled<decltype(make(args))>{tiling, make(args)}, args.signature->bytes());
      });
}

}  // namespace

Made MakeKernel(Device& device, const ChannelSumsOp& op, const Signature& signature) {
  return WithAccess(op.images.channels, {signature.inputs[0]}, [&]<typename Access>(Access) {
    return SummingKernel<Access>(
        device, op.images, [](const KernelArgs& args) { return Powers<Access>{InputOf(args, 0)}; });
  });
}

Made MakeKernel(Device& device, const ChannelTotalsOp& op, const Signature&) {
  const Reduction reduction({1, op.images.samples, op.images.channels});
  const auto run = [&device, reduction](const ChannelTotalsOp& op, const KernelArgs& args) {
    const int64_t channels = op.images.channels;
    const SampleTerms terms{{args.in<double>(0), channels},
                            InputOf(args, 1),
                            InputOf(args, 2),
                            {args.in<double>(3), channels},
                            1.0 / op.images.pixels};
    reduction.Run(device, terms, PairSink{channels, args.out<double>()}, args);
  };
  return PlainKernel(op, run, {reduction.scratch()});
}

Made MakeKernel(Device& device, const BatchNormOp& op, const Signature&) {
  const Reduction reduction({1, op.groups, op.images.channels});
  const auto run = [&device, reduction](const BatchNormOp& op, const KernelArgs& args) {
    const BatchNormChannel channel(op, args);
    reduction.Run(device, StoredPairs{channel.sums, op.groups}, BatchNormSink{channel}, args);
  };
  return PlainKernel(op, run, {reduction.scratch()});
}

Made MakeKernel(Device& device, const NormalizedSumsOp& op, const Signature&) {
  return PlainKernel(op, [&device](const NormalizedSumsOp& op, const KernelArgs& args) {
    const int64_t channels = op.images.channels;
    const NormalizedSums body{
        op, channels, {args.in<double>(0), channels}, args.in(1), OutputOf(args)};
    device.Run(Each<NormalizedSums>{op.images.samples * channels, body}, args.signature->bytes());
  });
}

Made MakeKernel(Device& device, const AffineOp& op, const Signature& signature) {
  const auto& [in, out] = signature;
  return WithAccess(op.images.channels, {in[0], in[3], out[0]}, [&]<typename Access>(Access) {
    return MappingKernel<Access>(device, op.images, [op](const KernelArgs& args) {
      return Affine<Access>{
          op, InputOf(args, 0), args.in(1), InputOf(args, 2), InputOf(args, 3), OutputOf(args)};
    });
  });
}

Made MakeKernel(Device& device, const AffineGradientOp& op, const Signature& signature) {
  const auto& [in, out] = signature;
  const bool has_lines = in[4].count > 0;
  return WithAccess(
      op.images.channels, {in[0], in[1], in[2], in[3], out[1]}, [&]<typename Access>(Access) {
        if (has_lines) {
          return SummingKernel<Access>(device, op.images, [op](const KernelArgs& args) {
            return MaskedGradient<Access>{op.images.channels, InputOf(args, 0), InputOf(args, 2),
                                          args.in(4)};
          });
        }
        return SummingKernel<Access>(device, op.images, [](const KernelArgs& args) {
          return JoinedGradient<Access>{InputOf(args, 0), InputOf(args, 1), InputOf(args, 2),
                                        InputOf(args, 3), OutputOf(args, 1)};
        });
      });
}

Made MakeKernel(Device& device, const NormGradientOp& op, const Signature& signature) {
  const auto& [in, out] = signature;
  return WithAccess(op.images.channels, {in[0], in[1], out[0]}, [&]<typename Access>(Access) {
    return MappingKernel<Access>(device, op.images, [op](const KernelArgs& args) {
      return NormGradient<Access>{
          op,         1.0f / op.images.pixels, InputOf(args, 0), InputOf(args, 1), args.in(2),
          args.in(3), InputOf(args, 4),        InputOf(args, 5), OutputOf(args)};
    });
  });
}

}  // namespace gradwire::cuda
