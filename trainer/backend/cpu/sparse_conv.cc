// A patch is the inputs of one output pixel, as [tap, channel]. The scratch memory has, for each
// part of the batch, a patch's worth of weights or gradients for each output channel, and then
// some patches.

#include "trainer/backend/cpu/sparse_conv.h"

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
int64_t TilesOf(const ConvOp& op) { return (PatchOf(op) + kTile - 1) / kTile; }
// With a cache line more, or the rows' tiles would all want the same few places in the cache.
int64_t StrideOf(const ConvOp& op) { return TilesOf(op) * kTile + 16; }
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

// Multiplies a matrix that is mostly zeros by rows of `stride` floats.
class Terms {
 public:
  Terms(size_t capacity, int64_t stride) : terms_(capacity + 1), stride_(stride) {}

  // Element (i, j) of the matrix is at `i * outer.step + j * inner.step`.
  struct Axis {
    int64_t size;
    int64_t step;
  };

  void Collect(const float* matrix, Axis outer, Axis inner) {
    ends_.resize(outer.size);
    size_t size = 0;
    for (int64_t i = 0; i < outer.size; ++i) {
      for (int64_t j = 0; j < inner.size; ++j) {
        const float factor = matrix[i * outer.step + j * inner.step];
        terms_[size] = {j * stride_, factor};
        size += factor != 0;
      }
      ends_[i] = size;
    }
  }

  // One tile of all the rows at a time, which stays in the nearest cache.
  GW_FUSED void Multiply(const float* rows, float* product, bool adds) const {
    constexpr int kVectors = kTile / 8;
    for (int64_t first = 0; first + kTile <= stride_; first += kTile) {
      float* to = product + first;
      for (size_t i = 0, term = 0; i < ends_.size(); ++i, to += stride_) {
        Eight sums[kVectors] = {};
        for (; term < ends_[i]; ++term) {
          const auto [row, factor] = terms_[term];
#pragma GCC unroll 8
          for (int64_t j = 0; j < kVectors; ++j)
            sums[j] += factor * EightAt(rows + row + first + 8 * j);
        }
#pragma GCC unroll 8
        for (int64_t j = 0; j < kVectors; ++j)
          EightAt(to + 8 * j) = adds ? EightAt(to + 8 * j) + sums[j] : sums[j];
      }
    }
  }

 private:
  // The nonzeros, each with where its row begins, and where those of each result end.
  std::vector<std::pair<int32_t, float>> terms_;
  std::vector<size_t> ends_;
  const int64_t stride_;
};

// Of the output pixels from `begin` to `end`.
void AddDataGradients(const ConvOp& op, const KernelArgs& args, int64_t begin, int64_t end,
                      const float* weights, float* patches) {
  const int64_t stride = StrideOf(op), channels = op.out_channels;
  Terms terms(kPatches * channels, stride);
  for (int64_t first = begin; first < end; first += kPatches) {
    const int64_t count = std::min(kPatches, end - first);
    terms.Collect(args.in(0) + first * channels, {count, channels}, {channels, 1});
    terms.Multiply(weights, patches, false);
    for (int64_t i = 0; i < count; ++i) {
      ForEachRun(op, first + i, [&](int64_t x, int64_t at, int64_t size) {
        Add(patches + i * stride + at, size, args.out() + x);
      });
    }
  }
}

void AddWeightGradients(const ConvOp& op, const KernelArgs& args, int64_t begin, int64_t end,
                        float* sums, float* patches) {
  const int64_t stride = StrideOf(op);
  const auto padded = [](const Sweep& s) {
    return !s.Inside(s.Source(0, 0)) || !s.Inside(s.Source(s.out - 1, s.kernel - 1));
  };
  Terms terms(kPatches * op.out_channels, stride);
  for (int64_t first = begin; first < end; first += kPatches) {
    const int64_t count = std::min(kPatches, end - first);
    if (padded(op.height) || padded(op.width)) std::fill_n(patches, count * stride, 0.0f);
    for (int64_t i = 0; i < count; ++i) {
      ForEachRun(op, first + i, [&](int64_t x, int64_t at, int64_t size) {
        std::copy_n(args.in(1) + x, size, patches + i * stride + at);
      });
    }
    terms.Collect(args.in(0) + first * op.out_channels, {op.out_channels, 1},
                  {count, op.out_channels});
    terms.Multiply(patches, sums, true);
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
