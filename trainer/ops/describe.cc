#include "trainer/ops/describe.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "common/tensor/shape.h"
#include "proto/program.pb.h"

namespace gradwire {
namespace {

std::string Named(absl::string_view name, const Sizes& sizes, bool backward = false) {
  return absl::StrCat(name, backward ? " gradient " : " ", FormatShape(sizes));
}

Sizes Of(const Around& axis) { return {axis.outer, axis.size, axis.inner}; }
Sizes Of(const Images& images) { return {images.samples, images.pixels, images.channels}; }
Sizes Of(const Pooling& p) { return {p.batch, p.height.in, p.width.in, p.channels}; }

std::string Text(const ConvOp& op) {
  constexpr const char* kPasses[] = {"convolution", "convolution's input gradient",
                                     "convolution's weight gradient"};
  return absl::StrFormat(
      "%s to %d channels, kernel %dx%d, stride %dx%d, %d groups",
      Named(kPasses[op.pass], {op.batch, op.height.in, op.width.in, op.in_channels}),
      op.out_channels, op.height.kernel, op.width.kernel, op.height.stride, op.width.stride,
      op.groups);
}

std::string Text(const ProductOp& op) { return Named("product", {op.batches, op.m, op.n, op.k}); }
std::string Text(const MaxPoolOp& op) { return Named("max pool", Of(op.pooling), op.backward); }
std::string Text(const AveragePoolOp& op) {
  return Named("average pool", Of(op.pooling), op.backward);
}
std::string Text(const ChannelSumsOp& op) { return Named("channel sums", Of(op.images)); }
std::string Text(const ChannelTotalsOp& op) { return Named("channel totals", Of(op.images)); }
std::string Text(const BatchNormOp& op) { return Named("batch norm", Of(op.images), op.backward); }
std::string Text(const NormalizedSumsOp& op) { return Named("normalized sums", Of(op.images)); }
std::string Text(const AffineOp& op) { return Named("affine", Of(op.images)); }
std::string Text(const AffineGradientOp& op) { return Named("affine", Of(op.images), true); }
std::string Text(const NormGradientOp& op) { return Named("norm", Of(op.images), true); }
std::string Text(const NormalizeOp& op) {
  return Named("normalize", {op.rows, op.width}, op.backward);
}
std::string Text(const SoftmaxOp& op) { return Named("softmax", Of(op.axis), op.backward); }
std::string Text(const UnaryOp& op) {
  return Named(absl::AsciiStrToLower(v1::Unary::Function_Name(int{op.function.kind})), {op.count},
               op.backward);
}
std::string Text(const BinaryOp& op) {
  return Named(absl::AsciiStrToLower(v1::Binary::Function_Name(int(op.arithmetic))), op.shape);
}
std::string Text(const DropoutOp& op) { return Named("dropout", Of(op.axis)); }
std::string Text(const SumOp& op) { return Named("sum", Of(op.axis)); }
std::string Text(const CopyOp& op) { return Named("copy", op.shape); }
std::string Text(const RoundOp& op) { return Named("round", op.counts); }
std::string Text(const ConcatOp& op) { return Named("concat", op.widths); }
std::string Text(const GatherOp& op) { return Named("gather", Of(op.axis), op.backward); }
std::string Text(const LossOp& op) { return Named("loss", {op.rows, op.width}); }

}  // namespace

std::string DescribeOp(const Op& op) {
  return std::visit([](const auto& known) { return Text(known); }, op);
}

}  // namespace gradwire
