// The parts of a batch normalization that go over the images. Each loop is compiled for both types
// and for each choice of operands, so that it is one pass through memory with no branch.

#include "trainer/backend/batch_norm.h"
#include "trainer/backend/cpu/kernels.h"
#include "trainer/backend/cpu/loops.h"

namespace gradwire::cpu {
namespace {

// Some pixels of one sample.
struct Run {
  int64_t sample, pixels, channels;
  // Where they begin in the images.
  int64_t first;
};

// Cuts each sample into as many runs as it takes to have one for each thread.
class Runs {
 public:
  explicit Runs(const Images& images)
      : images_(images),
        parts_(PartsFor(images.samples * images.pixels, images.channels)),
        cuts_((parts_ - 1) / images.samples + 1) {}

  int64_t count() const { return images_.samples * cuts_; }
  int64_t cuts() const { return cuts_; }

  // Calls `work(index, run)` for each.
  template <typename Work>
  void ForEach(const Work& work) const {
    ForParts(parts_, count(), [&](int, int64_t begin, int64_t end) {
      const auto [samples, pixels, channels] = images_;
      for (int64_t i = begin; i < end; ++i) {
        const int64_t from = pixels * (i % cuts_) / cuts_, to = pixels * (i % cuts_ + 1) / cuts_;
        work(i, Run{i / cuts_, to - from, channels, (i / cuts_ * pixels + from) * channels});
      }
    });
  }

 private:
  Images images_;
  int parts_;
  int64_t cuts_;
};

// Calls `body` with each flag as a std::bool_constant.
template <typename Body, typename... Rest>
void WithConstants(const Body& body, bool flag, Rest... rest) {
  const auto bind = [&](auto constant) {
    if constexpr (sizeof...(rest) == 0) {
      body(constant);
    } else {
      WithConstants([&](auto... more) { body(constant, more...); }, rest...);
    }
  };
  flag ? bind(std::true_type()) : bind(std::false_type());
}

// Adds to `sums` the pairs that `term(index, channel)` gives. It takes four pixels at a time, which
// loads and stores the sums a quarter as often.
template <typename Term>
[[gnu::always_inline]] inline void AddUp(Run run, double* __restrict sums, const Term& term) {
  const int64_t channels = run.channels;
  const auto add = [&]<int kPixels>(int64_t first) __attribute__((always_inline)) {
#pragma GCC ivdep
    for (int64_t c = 0; c < channels; ++c) {
      SumPair sum{sums[c], sums[channels + c]};
#pragma GCC unroll 4
      for (int pixel = 0; pixel < kPixels; ++pixel) {
        const SumPair next = term(first + pixel * channels + c, c);
        sum = {sum.plain + next.plain, sum.weighted + next.weighted};
      }
      sums[c] = sum.plain;
      sums[channels + c] = sum.weighted;
    }
  };
  int64_t pixel = 0;
  for (; pixel + 4 <= run.pixels; pixel += 4)
    add.template operator()<4>(run.first + pixel * channels);
  for (; pixel < run.pixels; ++pixel) add.template operator()<1>(run.first + pixel * channels);
}

template <typename T>
GW_WIDE void SumRun(const T* x, Run run, double* sums) {
  AddUp(
      run, sums, [=](int64_t i, int64_t) __attribute__((always_inline)) {
        const double value = Load(x[i]);
        return SumPair{value, value * value};
      });
}

// With `kFromLines` the lines give the mask, and there is no more_dy, y or g.
template <typename T, bool kFromLines, bool kMore, bool kFromY>
GW_WIDE void SumGradientRun(const KernelArgs& args, Run run, double* sums) {
  const T *dy = args.in<T>(0), *more_dy = args.in<T>(1), *x = args.in<T>(2), *y = args.in<T>(3);
  const float* lines = args.in(4);
  T* stored = args.out<T>(1);
  AddUp(
      run, sums, [=](int64_t i, int64_t c) __attribute__((always_inline)) {
        const float value = Load(x[i]);
        float g = Load(dy[i]);
        if constexpr (kMore) g += Load(more_dy[i]);
        if constexpr (kFromY) g = Load(y[i]) <= 0 ? 0 : g;
        if constexpr (kFromLines) g = Line::Of(lines, run.channels, c).At(value) <= 0 ? 0 : g;
        if constexpr (kMore || kFromY) Store(g, stored[i]);
        return SumPair{g, double{g} * value};
      });
}

template <typename T, bool kGate, bool kResidual, bool kRelu>
GW_WIDE void AffineRun(const KernelArgs& args, Run run) {
  const int64_t channels = run.channels;
  const T *x = args.in<T>(0), *residual = args.in<T>(3);
  const float *lines = args.in(1), *gate = kGate ? args.in(2) + run.sample * channels : nullptr;
  T* out = args.out<T>();
  for (int64_t i = run.first; i < run.first + run.pixels * channels; i += channels) {
#pragma GCC ivdep
    for (int64_t c = 0; c < channels; ++c) {
      float y = Line::Of(lines, channels, c).At(Load(x[i + c]));
      if constexpr (kGate) y *= gate[c];
      if constexpr (kResidual) y += Load(residual[i + c]);
      Store(kRelu && y <= 0 ? 0 : y, out[i + c]);
    }
  }
}

template <typename T, bool kGate, bool kPooled, bool kRelu>
GW_WIDE void NormGradientRun(const KernelArgs& args, Run run, float per_pixel) {
  const int64_t channels = run.channels;
  const T *gradient = args.in<T>(0), *x = args.in<T>(1);
  const float *lines = args.in(2), *slopes = args.in(3);
  const float* gate = kGate ? args.in(4) + run.sample * channels : nullptr;
  const float* dpooled = kPooled ? args.in(5) + run.sample * channels : nullptr;
  T* dx = args.out<T>();
  for (int64_t i = run.first; i < run.first + run.pixels * channels; i += channels) {
#pragma GCC ivdep
    for (int64_t c = 0; c < channels; ++c) {
      const Line line = Line::Of(lines, channels, c);
      const float value = Load(x[i + c]);
      float dz = Load(gradient[i + c]);
      if constexpr (kRelu) dz = line.At(value) <= 0 ? 0 : dz;
      if constexpr (kGate) dz *= gate[c];
      if constexpr (kPooled) dz += dpooled[c] * per_pixel;
      Store(dz * line.factor + ((value - line.mean) * slopes[c] + slopes[channels + c]), dx[i + c]);
    }
  }
}

// A kernel whose first output is the sums that `add(args, run, sums)` makes of each sample.
template <typename Add>
std::unique_ptr<Kernel> SummingKernel(const Images& images, Add add) {
  const Runs runs(images);
  const int64_t size = 2 * images.channels;
  const auto run = [=](const Runs& runs, const KernelArgs& args) {
    double* sums = args.out<double>();
    double* partial = runs.cuts() == 1 ? sums : reinterpret_cast<double*>(args.scratch);
    runs.ForEach([&](int64_t index, Run run) {
      std::fill_n(partial + index * size, size, 0.0);
      add(args, run, partial + index * size);
    });
    if (runs.cuts() == 1) return;
    std::fill_n(sums, images.samples * size, 0.0);
    for (int64_t i = 0; i < runs.count(); ++i) {
      double* sum = sums + i / runs.cuts() * size;
      std::transform(sum, sum + size, partial + i * size, sum, std::plus<>());
    }
  };
  return PlainKernel(
      runs, run, {runs.cuts() == 1 ? 0 : Contents(runs.count() * size, DType::kFloat64).floats()});
}

// Which operands are images.
struct ImageOperands {
  std::vector<size_t> inputs, outputs;
};

// Calls `make` with an element of the images' type, which is bf16 if they all are. The kernel gets
// every other operand as float32.
template <typename Make>
std::unique_ptr<Kernel> ForImageType(const Signature& signature, const ImageOperands& images,
                                     const Make& make) {
  Signature narrow = Widened(signature);
  bool all = true;
  const auto keep = [&](const Contents& given, Contents& taken) {
    all &= given.count == 0 || given.type == DType::kBFloat16;
    taken = given;
  };
  for (const size_t i : images.inputs) keep(signature.inputs[i], narrow.inputs[i]);
  for (const size_t i : images.outputs) keep(signature.outputs[i], narrow.outputs[i]);
  if (!all) return InFloat32(make(float{}), signature);
  return Converting(make(BFloat16{}), narrow, signature, ConvertInParallel);
}

}  // namespace

std::unique_ptr<Kernel> MakeKernel(Device&, const ChannelSumsOp& op, const Signature& signature) {
  return ForImageType(signature, {{0}}, [&]<typename T>(T) {
    return SummingKernel(op.images, [](const KernelArgs& args, Run run, double* sums) {
      SumRun(args.in<T>(0), run, sums);
    });
  });
}

std::unique_ptr<Kernel> MakeKernel(Device&, const AffineGradientOp& op,
                                   const Signature& signature) {
  return ForImageType(signature, {{0, 1, 2, 3}, {1}}, [&]<typename T>(T) {
    return SummingKernel(op.images, [](const KernelArgs& args, Run run, double* sums) {
      if (args.in(4) != nullptr) return SumGradientRun<T, true, false, false>(args, run, sums);
      WithConstants([&](auto more, auto y) { SumGradientRun<T, false, more, y>(args, run, sums); },
                    args.in(1) != nullptr, args.in(3) != nullptr);
    });
  });
}

std::unique_ptr<Kernel> MakeKernel(Device&, const AffineOp& op, const Signature& signature) {
  return ForImageType(signature, {{0, 3}, {0}}, [&]<typename T>(T) {
    return PlainKernel(Runs(op.images), [op](const Runs& runs, const KernelArgs& args) {
      runs.ForEach([&](int64_t, Run run) {
        WithConstants([&](auto... flags) { AffineRun<T, flags...>(args, run); },
                      args.in(2) != nullptr, args.in(3) != nullptr, op.relu);
      });
    });
  });
}

std::unique_ptr<Kernel> MakeKernel(Device&, const NormGradientOp& op, const Signature& signature) {
  return ForImageType(signature, {{0, 1}, {0}}, [&]<typename T>(T) {
    return PlainKernel(Runs(op.images), [op](const Runs& runs, const KernelArgs& args) {
      const float per_pixel = 1.0 / op.images.pixels;
      runs.ForEach([&](int64_t, Run run) {
        if (op.relu) return NormGradientRun<T, false, false, true>(args, run, per_pixel);
        WithConstants(
            [&](auto... flags) { NormGradientRun<T, flags..., false>(args, run, per_pixel); },
            args.in(4) != nullptr, args.in(5) != nullptr);
      });
    });
  });
}

}  // namespace gradwire::cpu
