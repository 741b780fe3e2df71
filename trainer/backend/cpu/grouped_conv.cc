// A vector holds a slice of 16 channels, and so several whole groups. One permutation spreads
// member j of each group over that group's lanes, so every lane of every multiplication does useful
// work. A thread takes a band of an image's rows at a time, and copies it as floats into one padded
// plane for each slice.

#ifdef __x86_64__

#include "trainer/backend/cpu/avx512.h"
#include "trainer/backend/cpu/avx512_convs.h"
#include "trainer/backend/cpu/loops.h"

namespace gradwire::cpu {
namespace {

// The output rows of a band, and the pixels of a row whose sums stay in registers.
constexpr int64_t kBandRows = 7, kPixels = 14, kTaps = 9;

template <typename T, int kStride>
class GroupedConv : public Kernel {
 public:
  explicit GroupedConv(const ConvOp& op)
      : op_(op),
        channels_(op.in_channels),
        members_(channels_ / op.groups),
        bands_((op.height.out - 1) / kBandRows + 1),
        row_((((op.width.out - 1) / kPixels + 1) * kPixels * kStride + 2) * kLanes),
        plane_((kBandRows * kStride + 2) * row_),
        weights_(channels_ * members_ * kTaps),
        parts_(PartsFor(op.batch * bands_, op.width.out * kBandRows * channels_)) {}

  Needs needs() const override { return {size_t(weights_ + parts_ * FloatsPerPart())}; }
  Implementation implementation() const override { return {"gradwire:grouped"}; }

  void Run(const KernelArgs& args) override {
    const bool learns = op_.pass == ConvOp::kWeights;
    if (!learns)
      ForEachWeight([&](int64_t stored, int64_t packed) {
        args.scratch[packed] = Load(args.in<T>(1)[stored]);
      });
    const auto own = [&](int part) { return args.scratch + weights_ + part * FloatsPerPart(); };
    ForParts(parts_, op_.batch * bands_, [&](int part, int64_t begin, int64_t end) {
      std::fill_n(own(part), FloatsPerPart(), 0.0f);
      for (int64_t i = begin; i < end; ++i) {
        const int64_t first = i % bands_ * kBandRows;
        const Band band{i / bands_, first, std::min(kBandRows, op_.height.out - first),
                        own(part) + weights_};
        Gather(args.in<T>(learns ? 1 : 0), band);
        learns ? AddGradients(args.in<T>(0), band, own(part)) : Convolve(args, band);
      }
    });
    if (!learns) return;
    for (int part = 1; part < parts_; ++part)
      std::transform(own(0), own(0) + weights_, own(part), own(0), std::plus<>());
    ForEachWeight([&](int64_t stored, int64_t packed) { args.out()[stored] = own(0)[packed]; });
  }

 private:
  struct Band {
    int64_t image, first_row, rows;
    // [slices, rows of the input with their padding, row_].
    float* planes;
  };

  // A part has its sums of the weights' gradient, and then its planes.
  int64_t FloatsPerPart() const { return weights_ + channels_ / kLanes * plane_; }

  // Calls `visit` with each weight's place in the tensor, and in [slice, member, tap, lane]. Going
  // forward a lane is an output channel and the member an input; otherwise it is the other way
  // round. The input gradient is then a forward pass with the taps reversed.
  template <typename Visit>
  void ForEachWeight(const Visit& visit) const {
    for (int64_t c = 0; c < channels_; ++c) {
      for (int64_t j = 0; j < members_; ++j) {
        const int64_t stored = op_.pass == ConvOp::kForward
                                   ? c * members_ + j
                                   : (c - c % members_ + j) * members_ + c % members_;
        const int64_t packed = (c / kLanes * members_ + j) * kTaps * kLanes + c % kLanes;
        for (int64_t tap = 0; tap < kTaps; ++tap)
          visit(stored * kTaps + (op_.pass == ConvOp::kData ? kTaps - 1 - tap : tap),
                packed + tap * kLanes);
      }
    }
  }

  // Gives each lane the element of member `j` of its group.
  GW_AVX512 __m512i Spread(int64_t j) const {
    const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    return _mm512_or_epi32(_mm512_and_epi32(lanes, _mm512_set1_epi32(-members_)),
                           _mm512_set1_epi32(j));
  }

  // The padding to the left and right is never written, and stays 0.
  GW_AVX512 void Gather(const T* images, const Band& band) const {
    for (int64_t row = 0; row < (band.rows - 1) * kStride + 3; ++row) {
      const int64_t y = band.first_row * kStride + row - 1;
      const bool inside = op_.height.Inside(y);
      const T* from =
          images + (inside ? (band.image * op_.height.in + y) * op_.width.in * channels_ : 0);
      for (int64_t x = 0; x < op_.width.in; ++x) {
        float* to = band.planes + row * row_ + (x + 1) * kLanes;
        for (int64_t c = 0; c < channels_; c += kLanes, from += kLanes, to += plane_)
          StoreLanes(inside ? LoadLanes(from) : _mm512_setzero_ps(), to);
      }
    }
  }

  // Where a row of the band begins in y or dy.
  int64_t RowOf(const Band& band, int64_t row) const {
    return (band.image * op_.height.out + band.first_row + row) * op_.width.out * channels_;
  }

  GW_AVX512 void Convolve(const KernelArgs& args, const Band& band) const {
    for (int64_t row = 0; row < band.rows; ++row) {
      for (int64_t c = 0; c < channels_; c += kLanes) {
        for (int64_t x = 0; x < op_.width.out; x += kPixels) {
          const float* corner =
              band.planes + c / kLanes * plane_ + (row * row_ + x * kLanes) * kStride;
          __m512 sums[kPixels];
#pragma GCC unroll 14
          for (__m512& sum : sums)
            sum = op_.has_bias ? LoadLanes(args.in(2) + c) : _mm512_setzero_ps();
          AddWindows(corner, args.scratch + c * members_ * kTaps, sums);
          T* out = args.out<T>() + RowOf(band, row) + x * channels_ + c;
#pragma GCC unroll 14
          for (int64_t p = 0; p < kPixels; ++p) {
            if (x + p < op_.width.out) StoreLanes(sums[p], out + p * channels_);
          }
        }
      }
    }
  }

  [[gnu::always_inline]] GW_AVX512 void AddWindows(const float* corner, const float* weights,
                                                   __m512* sums) const {
    for (int64_t j = 0; j < members_; ++j) {
      const __m512i spread = Spread(j);
      for (int64_t y = 0; y < 3; ++y, weights += 3 * kLanes) {
        const __m512 taps[] = {LoadLanes(weights), LoadLanes(weights + kLanes),
                               LoadLanes(weights + 2 * kLanes)};
#pragma GCC unroll 32
        for (int x = 0; x < (kPixels - 1) * kStride + 3; ++x) {
          const __m512 input = _mm512_maskz_permutexvar_ps(
              0xffff, spread, LoadLanes(corner + y * row_ + x * kLanes));
#pragma GCC unroll 3
          for (int tap = 0; tap < 3; ++tap) {
            const int p = (x - tap) / kStride;
            if (x >= tap && (x - tap) % kStride == 0 && p < kPixels)
              sums[p] = _mm512_fmadd_ps(input, taps[tap], sums[p]);
          }
        }
      }
    }
  }

  // Two members of each group at a time.
  GW_AVX512 void AddGradients(const T* dy, const Band& band, float* totals) const {
    for (int64_t c = 0; c < channels_; c += kLanes) {
      for (int64_t j = 0; j < members_; j += 2, totals += 2 * kTaps * kLanes) {
        const __m512i spreads[] = {Spread(j), Spread(j + 1)};
        __m512 sums[2 * kTaps] = {};
        for (int64_t row = 0; row < band.rows; ++row) {
          const float* corner = band.planes + c / kLanes * plane_ + row * kStride * row_;
          const T* gradients = dy + RowOf(band, row) + c;
          for (int64_t x = 0; x < op_.width.out; ++x, corner += kStride * kLanes) {
            const __m512 both = LoadLanes(gradients + x * channels_);
            const __m512 first = _mm512_maskz_permutexvar_ps(0xffff, spreads[0], both);
            const __m512 second = _mm512_maskz_permutexvar_ps(0xffff, spreads[1], both);
#pragma GCC unroll 9
            for (int tap = 0; tap < kTaps; ++tap) {
              const __m512 input = LoadLanes(corner + tap / 3 * row_ + tap % 3 * kLanes);
              sums[tap] = _mm512_fmadd_ps(input, first, sums[tap]);
              sums[kTaps + tap] = _mm512_fmadd_ps(input, second, sums[kTaps + tap]);
            }
          }
        }
#pragma GCC unroll 18
        for (int i = 0; i < 2 * kTaps; ++i)
          StoreLanes(LoadLanes(totals + i * kLanes) + sums[i], totals + i * kLanes);
      }
    }
  }

  const ConvOp op_;
  const int64_t channels_, members_, bands_;
  // In floats.
  const int64_t row_, plane_, weights_;
  const int parts_;
};

template <typename T>
std::unique_ptr<Kernel> Make(const ConvOp& op) {
  if (op.height.stride == 1) return std::make_unique<GroupedConv<T, 1>>(op);
  return std::make_unique<GroupedConv<T, 2>>(op);
}

}  // namespace

std::unique_ptr<Kernel> MakeGroupedConv(const ConvOp& op, const Signature& signature) {
  const auto suits = [&](const Sweep& s) {
    return s.kernel == 3 && s.padding == 1 && s.padding_end == 1 && s.dilation == 1 &&
           s.stride == op.height.stride && s.stride <= (op.pass == ConvOp::kData ? 1 : 2);
  };
  const int64_t members = op.in_channels / op.groups;
  if (!suits(op.height) || !suits(op.width) || op.groups == 1 ||
      op.in_channels != op.out_channels || op.in_channels % kLanes != 0 || members < 2 ||
      kLanes % members != 0 || !Avx512Suits(op, signature)) {
    return nullptr;
  }
  return signature.inputs[0].type == DType::kFloat32 ? Make<float>(op) : Make<BFloat16>(op);
}

}  // namespace gradwire::cpu

#endif
