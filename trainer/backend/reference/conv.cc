#include <algorithm>

#include "trainer/backend/reference/kernels.h"

namespace gradwire::reference {

// Each pass goes over the same products x * weight, and adds them up by another index.
void Run(const ConvOp& op, const KernelArgs& args) {
  const int64_t group_in = op.in_channels / op.groups, group_out = op.out_channels / op.groups;
  const int64_t taps = op.height.kernel * op.width.kernel;
  const int64_t outputs = op.batch * op.height.out * op.width.out * op.out_channels;
  const int64_t sizes[] = {outputs, op.batch * op.height.in * op.width.in * op.in_channels,
                           op.out_channels * group_in * taps};
  std::vector<double> sums(sizes[op.pass]);
  const float *a = args.in(0), *b = args.in(1);
  for (int64_t y = 0; y < outputs; ++y) {
    const int64_t channel = y % op.out_channels;
    if (op.has_bias) sums[y] = args.in(2)[channel];
    ForEachTap(op.height, op.width, y / op.out_channels, [&](int64_t source, int64_t tap) {
      for (int64_t c = 0; c < group_in; ++c) {
        const int64_t x = source * op.in_channels + channel / group_out * group_in + c;
        const int64_t w = (channel * group_in + c) * taps + tap;
        if (op.pass == ConvOp::kForward) sums[y] += double{a[x]} * b[w];
        if (op.pass == ConvOp::kData) sums[x] += double{a[y]} * b[w];
        if (op.pass == ConvOp::kWeights) sums[w] += double{a[y]} * b[x];
      }
    });
  }
  std::copy(sums.begin(), sums.end(), args.out());
}

}  // namespace gradwire::reference
