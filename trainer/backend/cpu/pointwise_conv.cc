// Each pass is a matrix product, whose right side is packed into panels of 64 columns. The unit of
// the inner dimension is a word: one float, or two neighbouring bf16 that one instruction
// multiplies.

#ifdef __x86_64__

#include <cstring>

#include "trainer/backend/cpu/avx512.h"
#include "trainer/backend/cpu/avx512_convs.h"
#include "trainer/backend/cpu/loops.h"

namespace gradwire::cpu {
namespace {

constexpr char kName[] = "gradwire:pointwise";

using Word __attribute__((may_alias)) = float;

// The sums of a tile of so many rows and columns stay in registers.
constexpr int64_t kRows = 6, kVectors = 4, kColumns = kVectors * kLanes;
// So many words of panels stay in a core's second cache.
constexpr int64_t kCachedWords = 128 << 10;

template <typename T>
constexpr int64_t kPerWord = std::is_same_v<T, float> ? 1 : 2;

int64_t DivideUp(int64_t a, int64_t b) { return (a - 1) / b + 1; }

template <typename Out>
struct Tile {
  // Word k of row r of the left side is left[r][k * step].
  const Word* left[kRows];
  int64_t step;
  // [words, kColumns].
  const Word* panel;
  int64_t words;
  // Rows past the end of the matrix have no output.
  Out* out[kRows];
  // What the sums start from, if it is not null.
  const float* start[kRows];
  // Memory that will be needed soon. One cache line of it is fetched for every eight words.
  const char* soon;
};

template <typename T, typename Out>
GW_AVX512 void Multiply(const Tile<Out>& tile) {
  __m512 sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = _mm512_setzero_ps();
      if (tile.out[r] != nullptr) __builtin_prefetch(tile.out[r] + v * kLanes, 1);
    }
  }
  const Word* panel = tile.panel;
  for (int64_t k = 0, at = 0; k < tile.words; ++k, at += tile.step, panel += kColumns) {
    __builtin_prefetch(tile.soon + 8 * k, 0, 2);
    __m512 right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = _mm512_load_ps(panel + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const __m512 left = _mm512_set1_ps(tile.left[r][at]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (std::is_same_v<T, float>) {
          sums[r][v] = _mm512_fmadd_ps(left, right[v], sums[r][v]);
        } else {
          sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)left, (__m512bh)right[v]);
        }
      }
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    if (tile.out[r] == nullptr) continue;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      if (tile.start[r] != nullptr) sums[r][v] += LoadLanes(tile.start[r] + v * kLanes);
      StoreLanes(sums[r][v], tile.out[r] + v * kLanes);
    }
  }
}

// Makes words of `count` columns of a matrix's row, or for bf16 of two rows. A second row that is
// null counts as zeros.
GW_AVX512 inline void PackColumns(const float* row, const float*, int64_t count, Word* to) {
  for (int64_t i = 0; i < count; i += kLanes) _mm512_store_ps(to + i, LoadLanes(row + i));
}
GW_AVX512 inline void PackColumns(const BFloat16* row, const BFloat16* second, int64_t count,
                                  Word* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const __m512i low =
        _mm512_maskz_srli_epi32(0xffff, _mm512_castps_si512(LoadLanes(row + i)), 16);
    const __m512 high = second == nullptr ? _mm512_setzero_ps() : LoadLanes(second + i);
    _mm512_store_ps(to + i, _mm512_or_ps(_mm512_castsi512_ps(low), high));
  }
}

// Which pixel of x each pixel of y reads.
class Sources {
 public:
  explicit Sources(const ConvOp& op) : height_(op.height), width_(op.width) {}

  bool strided() const { return height_.stride > 1 || width_.stride > 1; }
  int64_t operator[](int64_t pixel) const {
    if (!strided()) return pixel;
    const int64_t row = pixel / width_.out;
    return (row / height_.out * height_.in + row % height_.out * height_.stride) * width_.in +
           pixel % width_.out * width_.stride;
  }

 private:
  Sweep height_, width_;
};

// The forward pass and the input gradient: [pixels, inner] times the weights, which are packed into
// the scratch memory.
template <typename T>
class ImageProduct : public Kernel {
 public:
  explicit ImageProduct(const ConvOp& op)
      : op_(op),
        sources_(op),
        forward_(op.pass == ConvOp::kForward),
        pixels_(op.batch * op.height.out * op.width.out),
        words_((forward_ ? op.in_channels : op.out_channels) / kPerWord<T>),
        columns_(forward_ ? op.out_channels : op.in_channels),
        band_(std::clamp(kCachedWords / words_ / kColumns * kColumns, kColumns, columns_)) {}

  Needs needs() const override { return {size_t(words_ * columns_)}; }
  Implementation implementation() const override { return {kName}; }

  void Run(const KernelArgs& args) override {
    ForRanges(columns_ / kColumns, words_ * kColumns, [&](int64_t begin, int64_t end) {
      for (int64_t panel = begin; panel < end; ++panel) Pack(args, panel * kColumns);
    });
    if (!forward_ && sources_.strided()) {
      ForRanges(args.signature->outputs[0].bytes(), 1, [&](int64_t begin, int64_t end) {
        std::memset(args.out<char>() + begin, 0, end - begin);
      });
    }
    const int64_t tiles = DivideUp(pixels_, kRows);
    ForRanges(DivideUp(columns_, band_) * tiles, words_ * band_, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        MultiplyRows(args, i % tiles * kRows, i / tiles * band_);
    });
  }

 private:
  GW_AVX512 void Pack(const KernelArgs& args, int64_t first) const {
    Word* panel = args.scratch + first * words_;
    for (int64_t k = 0; k < words_ && !forward_; ++k) {
      const T* row = args.in<T>(1) + k * kPerWord<T> * columns_ + first;
      PackColumns(row, row + columns_, kColumns, panel + k * kColumns);
    }
    // Going forward the weights are transposed, a cache line of each row at a time.
    const Word* rows = args.in<Word>(1) + (forward_ ? first * words_ : 0);
    for (int64_t k = 0; k < words_ && forward_; k += kLanes) {
      for (int64_t column = 0; column < kColumns; ++column) {
#pragma GCC unroll 16
        for (int64_t i = k; i < k + kLanes; ++i)
          panel[i * kColumns + column] = rows[column * words_ + i];
      }
    }
  }

  // Some pixels, from `first_pixel` on, times one band of the weights.
  void MultiplyRows(const KernelArgs& args, int64_t first_pixel, int64_t first_column) const {
    const auto left_of = [&](int64_t pixel) {
      pixel = std::min(pixel, pixels_ - 1);
      return args.in<Word>(0) + (forward_ ? sources_[pixel] : pixel) * words_;
    };
    Tile<T> tile{.step = 1, .words = words_};
    T* rows[kRows] = {};
    for (int64_t r = 0, pixel = first_pixel; r < kRows; ++r, ++pixel) {
      tile.left[r] = left_of(pixel);
      if (pixel < pixels_)
        rows[r] = args.out<T>() + (forward_ ? pixel : sources_[pixel]) * columns_;
    }
    const int64_t end = std::min(first_column + band_, columns_);
    for (int64_t column = first_column, next = kRows; column < end; column += kColumns, next += 2) {
      tile.panel = args.scratch + column * words_;
      tile.soon = reinterpret_cast<const char*>(left_of(first_pixel + std::min(next, 2 * kRows)));
      for (int r = 0; r < kRows; ++r) {
        tile.out[r] = rows[r] == nullptr ? nullptr : rows[r] + column;
        tile.start[r] = op_.has_bias ? args.in(2) + column : nullptr;
      }
      Multiply<T>(tile);
    }
  }

  const ConvOp op_;
  const Sources sources_;
  const bool forward_;
  const int64_t pixels_, words_, columns_;
  // The columns whose panels stay in the cache together.
  const int64_t band_;
};

// The weight gradient: transpose(dy) times x, a run of pixels at a time. Threads take parts of the
// pixels if there are many, with sums of their own, and otherwise parts of the output channels.
template <typename T>
class WeightProduct : public Kernel {
 public:
  explicit WeightProduct(const ConvOp& op)
      : op_(op),
        sources_(op),
        pixels_(op.batch * op.height.out * op.width.out),
        weights_(op.out_channels * op.in_channels),
        threads_(PartsFor(pixels_, weights_)),
        pixel_parts_(std::clamp<int64_t>(pixels_ / 2048, 1, threads_)),
        channel_parts_(std::min(threads_ / pixel_parts_, op.out_channels / kLanes)) {}

  Needs needs() const override {
    return {size_t(threads_ * kPackedWords + (pixel_parts_ - 1) * weights_)};
  }
  Implementation implementation() const override { return {kName}; }

  void Run(const KernelArgs& args) override {
    float* const others = args.scratch + threads_ * kPackedWords;
    const int parts = pixel_parts_ * channel_parts_;
    ForParts(parts, parts, [&](int part, int64_t, int64_t) {
      const int64_t p = part / channel_parts_, c = part % channel_parts_,
                    vectors = op_.out_channels / kLanes;
      const int64_t begin = pixels_ * p / pixel_parts_, end = pixels_ * (p + 1) / pixel_parts_;
      Work work{.first_out = vectors * c / channel_parts_ * kLanes,
                .end_out = vectors * (c + 1) / channel_parts_ * kLanes,
                .packed = args.scratch + part * kPackedWords,
                .sums = p == 0 ? args.out() : others + (p - 1) * weights_};
      // Runs of equal length, since a short one would cost as much in sums as a long one.
      const int64_t runs = DivideUp(end - begin, kRunWords * kPerWord<T>);
      for (work.first_in = 0; work.first_in < op_.in_channels; work.first_in += kBand) {
        for (int64_t run = 0; run < runs; ++run) {
          work.first_pixel = begin + (end - begin) * run / runs;
          work.end_pixel = begin + (end - begin) * (run + 1) / runs;
          work.adds = run > 0;
          AddRun(args, work);
        }
      }
    });
    if (pixel_parts_ == 1) return;
    ForRanges(weights_, 1, [&](int64_t begin, int64_t end) {
      for (int64_t p = 1; p < pixel_parts_; ++p) {
        std::transform(args.out() + begin, args.out() + end, others + (p - 1) * weights_ + begin,
                       args.out() + begin, std::plus<>());
      }
    });
  }

 private:
  // x is packed for so many words of pixels and input channels, and dy for a strip of output
  // channels.
  static constexpr int64_t kRunWords = 128, kBand = 512, kStrip = kRows * kLanes;
  static constexpr int64_t kPackedWords = kRunWords * (kBand + kStrip + kLanes);

  struct Work {
    int64_t first_out, end_out;
    Word* packed;
    float* sums;
    int64_t first_in = 0, first_pixel = 0, end_pixel = 0;
    bool adds = false;
  };

  GW_AVX512 void AddRun(const KernelArgs& args, const Work& work) const {
    const int64_t ins = op_.in_channels, outs = op_.out_channels;
    const int64_t words = DivideUp(work.end_pixel - work.first_pixel, kPerWord<T>);
    const int64_t columns = std::min(kBand, ins - work.first_in);
    const T *x = args.in<T>(1) + work.first_in, *dy = args.in<T>(0);
    for (int64_t k = 0, pixel = work.first_pixel; k < words; ++k, pixel += kPerWord<T>) {
      const T* row = x + sources_[pixel] * ins;
      const T* second = pixel + 1 < work.end_pixel ? x + sources_[pixel + 1] * ins : nullptr;
      for (int64_t c = 0; c < columns; c += kColumns)
        PackColumns(row + c, second ? second + c : nullptr, kColumns,
                    work.packed + c * words + k * kColumns);
    }
    Word* const strip = work.packed + kRunWords * kBand;
    Tile<float> tile{.step = kStrip + kLanes, .words = words};
    // The next run's pixels are fetched meanwhile, first of x and then of dy.
    const int64_t next = std::min(pixels_ - work.end_pixel, work.end_pixel - work.first_pixel);
    const int64_t x_bytes = sources_.strided() ? 0 : next * ins * sizeof(T),
                  dy_bytes = next * outs * sizeof(T);
    int64_t fetched = 0;
    for (int64_t first = work.first_out; first < work.end_out; first += kStrip) {
      const int64_t count = std::min(kStrip, work.end_out - first);
      for (int64_t k = 0, pixel = work.first_pixel; k < words; ++k, pixel += kPerWord<T>) {
        const T* row = dy + pixel * outs + first;
        PackColumns(row, pixel + 1 < work.end_pixel ? row + outs : nullptr, count,
                    strip + k * tile.step);
      }
      for (int64_t row = 0; row < count; row += kRows) {
        for (int64_t c = 0; c < columns; c += kColumns, fetched += 8 * words) {
          tile.panel = work.packed + c * words;
          tile.soon = fetched < x_bytes
                          ? args.in<char>(1) + work.end_pixel * ins * sizeof(T) + fetched
                      : fetched < x_bytes + dy_bytes
                          ? args.in<char>(0) + work.end_pixel * outs * sizeof(T) + fetched - x_bytes
                          : reinterpret_cast<const char*>(tile.panel);
          for (int64_t r = 0; r < kRows; ++r) {
            tile.left[r] = strip + std::min(row + r, count - 1);
            tile.out[r] =
                row + r < count ? work.sums + (first + row + r) * ins + work.first_in + c : nullptr;
            tile.start[r] = work.adds ? tile.out[r] : nullptr;
          }
          Multiply<T>(tile);
        }
      }
    }
  }

  const ConvOp op_;
  const Sources sources_;
  const int64_t pixels_, weights_, threads_, pixel_parts_, channel_parts_;
};

template <typename T>
std::unique_ptr<Kernel> Make(const ConvOp& op) {
  if (op.pass == ConvOp::kWeights) return std::make_unique<WeightProduct<T>>(op);
  return std::make_unique<ImageProduct<T>>(op);
}

}  // namespace

std::unique_ptr<Kernel> MakePointwiseConv(const ConvOp& op, const Signature& signature) {
  const auto pointwise = [](const Sweep& s) {
    return s.kernel == 1 && s.padding == 0 && s.padding_end == 0;
  };
  if (!pointwise(op.height) || !pointwise(op.width) || op.groups != 1 ||
      op.in_channels % kColumns != 0 || op.out_channels % kColumns != 0 ||
      !Avx512Suits(op, signature)) {
    return nullptr;
  }
  return signature.inputs[0].type == DType::kFloat32 ? Make<float>(op) : Make<BFloat16>(op);
}

}  // namespace gradwire::cpu

#endif
