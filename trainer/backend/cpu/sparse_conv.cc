// A patch is the inputs of one output pixel, as [tap, channel]. The scratch memory has, for each
// part of the batch, a patch's worth of weights or gradients for each output channel, and then
// some patches.

#include "trainer/backend/cpu/sparse_conv.h"

#include <cstring>

#include "trainer/backend/cpu/loops.h"
#include "trainer/backend/reference/kernels.h"

namespace gradwire::cpu {
namespace {

// A shorter patch does not pay for finding the zeros, and more weights do not stay in the cache.
constexpr int64_t kMinPatch = 128, kMaxWeights = 64 << 10;
// So many sums stay in registers, and so many patches are gathered at a time.
constexpr int64_t kTile = 64, kPatches = 64;

int64_t TapsOf(const ConvOp& op) { return op.height.kernel * op.width.kernel; }
int64_t PatchOf(const ConvOp& op) { return TapsOf(op) * op.in_channels; }
int64_t PixelsOf(const ConvOp& op) { return op.height.out * op.width.out; }
int64_t StrideOf(const ConvOp& op) { return (PatchOf(op) + kTile - 1) / kTile * kTile; }
size_t FloatsPerPart(const ConvOp& op) { return (op.out_channels + kPatches) * StrideOf(op); }
int PartsOf(const ConvOp& op) { return PartsFor(op.batch, PixelsOf(op) * PatchOf(op)); }

// Calls `visit` with each weight's place in the tensor, and in a part's scratch memory.
template <typename Visit>
void ForEachWeight(const ConvOp& op, Visit visit) {
  const int64_t taps = TapsOf(op), stride = StrideOf(op);
  for (int64_t out = 0, index = 0; out < op.out_channels; ++out) {
    for (int64_t in = 0; in < op.in_channels; ++in) {
      for (int64_t tap = 0; tap < taps; ++tap)
        visit(index++, out * stride + tap * op.in_channels + in);
    }
  }
}

// Calls `visit(in_image, in_patch, count)` for runs of floats that lie together in both.
template <typename Visit>
void ForEachRun(const ConvOp& op, int64_t pixel, Visit visit) {
  const Sweep& width = op.width;
  const int64_t left = width.Source(pixel % width.out, 0), channels = op.in_channels;
  if (width.dilation > 1 || left < 0 || left + width.kernel > width.in) {
    return reference::ForEachTap(op.height, width, pixel, [&](int64_t source, int64_t tap) {
      visit(source * channels, tap * channels, channels);
    });
  }
  Sweep first_column = width;
  first_column.kernel = 1;
  const int64_t row = width.kernel * channels;
  reference::ForEachTap(op.height, first_column, pixel, [&](int64_t source, int64_t tap) {
    visit(source * channels, tap * row, row);
  });
}

GW_WIDE int64_t CountNonzeros(const float* values, int64_t count) {
  int64_t nonzeros = 0;
  for (int64_t i = 0; i < count; ++i) nonzeros += values[i] != 0;
  return nonzeros;
}

GW_WIDE void Add(const float* __restrict from, int64_t count, float* __restrict to) {
  for (int64_t i = 0; i < count; ++i) to[i] += from[i];
}

// The nonzeros among some gradients, each with the row that it multiplies.
class Terms {
 public:
  Terms(size_t capacity, int64_t stride) : terms_(capacity), stride_(stride) {}

  void Collect(const float* gradients, int64_t count, int64_t step, const float* rows) {
    size_t size = 0;
    for (int64_t i = 0; i < count; ++i) {
      terms_[size] = {rows + i * stride_, gradients[i * step]};
      size += gradients[i * step] != 0;
    }
    size_ = size;
  }

  GW_WIDE void SumInto(float* to, bool adds) const {
    constexpr int kVectors = kTile / 8;
    for (int64_t first = 0; first < stride_; first += kTile) {
      Eight sums[kVectors] = {}, value;
      for (size_t i = 0; i < size_; ++i) {
        const auto [row, factor] = terms_[i];
#pragma GCC unroll 8
        for (int64_t j = 0; j < kVectors; ++j) {
          std::memcpy(&value, row + first + 8 * j, sizeof value);
          sums[j] += factor * value;
        }
      }
#pragma GCC unroll 8
      for (int64_t j = 0; j < kVectors; ++j) {
        std::memcpy(&value, to + first + 8 * j, sizeof value);
        value = adds ? value + sums[j] : sums[j];
        std::memcpy(to + first + 8 * j, &value, sizeof value);
      }
    }
  }

 private:
  std::vector<std::pair<const float*, float>> terms_;
  const int64_t stride_;
  size_t size_ = 0;
};

// Of the output pixels from `begin` to `end`.
void AddDataGradients(const ConvOp& op, const KernelArgs& args, int64_t begin, int64_t end,
                      const float* weights, float* patch) {
  Terms terms(op.out_channels, StrideOf(op));
  for (int64_t pixel = begin; pixel < end; ++pixel) {
    terms.Collect(args.in(0) + pixel * op.out_channels, op.out_channels, 1, weights);
    terms.SumInto(patch, false);
    ForEachRun(op, pixel,
               [&](int64_t x, int64_t at, int64_t size) { Add(patch + at, size, args.out() + x); });
  }
}

void AddWeightGradients(const ConvOp& op, const KernelArgs& args, int64_t begin, int64_t end,
                        float* sums, float* patches) {
  const int64_t stride = StrideOf(op);
  const auto padded = [](const Sweep& s) {
    return !s.Inside(s.Source(0, 0)) || !s.Inside(s.Source(s.out - 1, s.kernel - 1));
  };
  Terms terms(kPatches, stride);
  for (int64_t first = begin; first < end; first += kPatches) {
    const int64_t count = std::min(kPatches, end - first);
    if (padded(op.height) || padded(op.width)) std::fill_n(patches, count * stride, 0.0f);
    for (int64_t i = 0; i < count; ++i) {
      ForEachRun(op, first + i, [&](int64_t x, int64_t at, int64_t size) {
        std::copy_n(args.in(1) + x, size, patches + i * stride + at);
      });
    }
    for (int64_t c = 0; c < op.out_channels; ++c) {
      terms.Collect(args.in(0) + first * op.out_channels + c, count, op.out_channels, patches);
      terms.SumInto(sums + c * stride, true);
    }
  }
}

}  // namespace

size_t SparseConvScratch(const ConvOp& op) {
  const bool suits = op.pass != ConvOp::kForward && op.groups == 1 && PatchOf(op) >= kMinPatch &&
                     PatchOf(op) * op.out_channels <= kMaxWeights;
  return suits ? PartsOf(op) * FloatsPerPart(op) : 0;
}

bool RunSparseConv(const ConvOp& op, const KernelArgs& args) {
  const int64_t size = op.batch * PixelsOf(op) * op.out_channels;
  if (CountNonzeros(args.in(0), size) > size / 4) return false;
  const int parts = PartsOf(op);
  const size_t floats = FloatsPerPart(op);
  ForParts(parts, op.batch, [&](int part, int64_t begin, int64_t end) {
    float* rows = args.scratch + part * floats;
    std::fill_n(rows, floats, 0.0f);
    float* patches = rows + op.out_channels * StrideOf(op);
    const int64_t pixels = PixelsOf(op), image = op.height.in * op.width.in * op.in_channels;
    if (op.pass == ConvOp::kWeights)
      return AddWeightGradients(op, args, begin * pixels, end * pixels, rows, patches);
    ForEachWeight(op, [&](int64_t index, int64_t at) { rows[at] = args.in(1)[index]; });
    std::fill(args.out() + begin * image, args.out() + end * image, 0.0f);
    AddDataGradients(op, args, begin * pixels, end * pixels, rows, patches);
  });
  if (op.pass == ConvOp::kData) return true;
  for (int part = 1; part < parts; ++part)
    Add(args.scratch + part * floats, op.out_channels * StrideOf(op), args.scratch);
  ForEachWeight(op, [&](int64_t index, int64_t at) { args.out()[index] = args.scratch[at]; });
  return true;
}

}  // namespace gradwire::cpu
